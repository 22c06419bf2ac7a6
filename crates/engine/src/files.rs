//! Reading the configuration and the saga files from disk.

use std::{
    collections::BTreeMap,
    fs,
    io::{self, Read},
    path::Path,
    sync::Arc,
};

use estorno_core::{
    config::{Basics, Config, Destination, SagaFolder},
    environment::Environment,
    limits,
    saga::{Definition, missing_variables},
    source::{Problem, Source},
    text,
};

/// Saga definitions by name.
pub type Definitions = BTreeMap<String, Arc<Definition>>;

/// A configuration and its sagas, checked against each other and the environment.
pub struct Project {
    pub config: Arc<Config>,
    pub sagas: Definitions,
}

/// The variables of this process, less any that are not Unicode.
pub fn environment() -> Environment {
    std::env::vars_os()
        .filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()))
        .collect()
}

impl Project {
    /// Reports the first problem of each file.
    pub fn load(path: &Path, environment: &Environment) -> Result<Self, Vec<Problem>> {
        Self::with_sagas(parse_config(path, environment, Config::parse), path, environment)
    }

    /// For a configuration that is no file. Its paths start from the working folder.
    pub fn parse(text: &str, environment: &Environment) -> Result<Self, Vec<Problem>> {
        let path = "the configuration";
        Self::with_sagas(
            Config::parse(Source { path, text }, Path::new(""), environment),
            path.as_ref(),
            environment,
        )
    }

    fn with_sagas(
        config: Result<Config, Problem>,
        path: &Path,
        environment: &Environment,
    ) -> Result<Self, Vec<Problem>> {
        let config = config.map_err(|problem| vec![problem])?;
        let sagas = load_sagas(&config.sagas, Some(environment))?;
        for route in &config.routes {
            let blame = |cause| vec![problem(path, format!("the route `{}`: {cause}", route.name))];
            if let Some(intake) = &route.from {
                drop(estorno_transport::subscriber(&intake.broker, route.timeout).map_err(blame)?);
            }
            if let Destination::Broker(broker) = &route.to {
                estorno_transport::publisher(broker, route.timeout).map_err(blame)?;
            }
            if let Destination::Saga { name, .. } = &route.to
                && !sagas.contains_key(name)
            {
                let file = config.sagas.path.join(format!("{name}.toml"));
                let message = format!(
                    "the route `{}` starts the saga `{name}`, but there is no {}",
                    route.name,
                    file.display()
                );
                return Err(vec![problem(path, message)]);
            }
        }
        Ok(Self { config: config.into(), sagas })
    }
}

pub fn load_basics(path: &Path, environment: &Environment) -> Result<Basics, Problem> {
    parse_config(path, environment, Basics::parse)
}

fn parse_config<T>(
    path: &Path,
    environment: &Environment,
    parse: fn(Source, &Path, &Environment) -> Result<T, Problem>,
) -> Result<T, Problem> {
    if !path.exists() {
        return Err(problem(
            path,
            "no such file; `estorno init` writes one, and `-c FILE` names another".into(),
        ));
    }
    let source = Source { path: &path.to_string_lossy(), text: &read(path)? };
    parse(source, path.parent().unwrap_or(Path::new("")), environment)
}

/// With an `environment`, also refuses a saga that names a variable which it lacks.
pub fn load_sagas(
    folder: &SagaFolder,
    environment: Option<&Environment>,
) -> Result<Definitions, Vec<Problem>> {
    let listed =
        fs::read_dir(&folder.path).and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
    let mut paths: Vec<_> = match listed {
        Ok(paths) => paths,
        Err(error) if error.kind() == io::ErrorKind::NotFound && !folder.named => Vec::new(),
        Err(error) => {
            return Err(vec![problem(&folder.path, format!("cannot read the folder of sagas: {error}"))]);
        }
    };
    // Editors and macOS leave hidden files beside the real ones.
    paths.retain(|path| {
        path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("toml"))
            && path.file_name().is_some_and(|name| !name.as_encoded_bytes().starts_with(b"."))
    });
    paths.sort();
    let (mut sagas, mut problems) = (Definitions::new(), Vec::new());
    for path in paths {
        match load_saga(&path, environment) {
            Ok((name, definition)) => _ = sagas.insert(name, definition.into()),
            Err(problem) => problems.push(problem),
        }
    }
    if problems.is_empty() { Ok(sagas) } else { Err(problems) }
}

fn load_saga(path: &Path, environment: Option<&Environment>) -> Result<(String, Definition), Problem> {
    let name = path.file_stem().unwrap_or_default().to_string_lossy().into_owned();
    text::check_name("saga", &name).map_err(|message| problem(path, message))?;
    let shown = path.to_string_lossy();
    let definition = Definition::parse(Source { path: &shown, text: &read(path)? })?;
    environment.map_or(Ok(()), |environment| missing_variables(&definition, &shown, environment))?;
    Ok((name, definition))
}

fn read(path: &Path) -> Result<String, Problem> {
    let text =
        fs::File::open(path).and_then(|file| io::read_to_string(file.take(limits::FILE_BYTES as u64 + 1)));
    text.map_err(|error| problem(path, format!("cannot read it: {error}")))
}

fn problem(path: &Path, message: String) -> Problem {
    Problem { message, path: path.to_string_lossy().into_owned(), line: None }
}
