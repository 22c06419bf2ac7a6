//! `estorno init`.

use std::{fs, io::Write, path::Path};

use estorno_core::{config::Basics, source::Source};
use estorno_engine::files;
use serde_json::json;

use crate::{
    failure::{Doing, Failure, Outcome},
    options::Options,
};

const CONFIG: &str = include_str!("init/estorno.toml");
const SAGA: &str = include_str!("init/order.toml");
const TESTS: &str = include_str!("init/order.test.toml");
const DEFAULT_DATABASE: &str = "sqlite://estorno.db";

#[derive(clap::Args)]
pub struct Args {
    /// Your service's own database: postgres://user@host/name, mysql://user@host/name or sqlite://file.db
    #[arg(long, value_name = "URL", default_value = DEFAULT_DATABASE)]
    database: String,
}

pub async fn run(options: &Options, args: Args) -> Outcome {
    let path = &options.config;
    if path.exists() {
        return Err(Failure::usage(format!(
            "{} exists already; edit it, and run `estorno migrate`",
            path.display()
        )));
    }
    let folder = path.parent().unwrap_or(Path::new(""));
    let environment = files::environment();
    let text =
        CONFIG.replacen(&format!("\"{DEFAULT_DATABASE}\""), &toml::Value::from(args.database).to_string(), 1);
    let basics = Basics::parse(
        Source { path: "--database", text: &text },
        folder,
        &environment,
        estorno_store::parse_database,
    )
    .map_err(|problem| Failure::usage(format!("--database: {}", problem.message)))?;

    // The tables come first, so that a wrong URL leaves no file to clean up before the next try.
    fs::create_dir_all(folder).doing(format_args!("create {}", folder.display()))?;
    super::open(&basics.database, &environment)?.migrate().await?;
    let saga = basics.sagas.path.join("order.toml");
    let tests = basics.sagas.path.join("tests/order.toml");
    fs::create_dir_all(basics.sagas.path.join("tests")).doing("create the folder of sagas")?;
    let mut written = Vec::new();
    // The example's tests would not fit a saga that is there already.
    let example = [(&saga, SAGA), (&tests, TESTS)].into_iter().filter(|_| !saga.exists());
    let files = Vec::from_iter([(path, text.as_str())].into_iter().chain(example));
    for (file, text) in files.into_iter().filter(|(file, _)| !file.exists()) {
        fs::File::create_new(file)
            .and_then(|mut file| file.write_all(text.as_bytes()))
            .doing(format_args!("write {}", file.display()))?;
        written.push(file.display().to_string());
    }

    let outbox = format!("{}outbox", basics.database.table_prefix);
    let key = if basics.database.reserves_key { "`key`" } else { "key" };
    options.report_advice(&json!({"written": written}), || {
        format!(
            "Wrote {}, and installed the tables.\n\nNext, start `estorno run`, and commit an event to see it printed:\n\n  \
             INSERT INTO {outbox} (topic, {key}, payload) VALUES ('orders', '42', '{{\"id\": 42}}');",
            written.join(", ")
        )
    })
}
