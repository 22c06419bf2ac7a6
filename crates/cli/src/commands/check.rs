//! `estorno check`.

use std::collections::BTreeSet;

use estorno_engine::files::{self, Project};
use serde_json::json;

use crate::{Options, failure::Outcome, output::count};

pub fn run(options: &Options) -> Outcome {
    let environment = files::environment();
    let project = Project::load(&options.config, &environment);
    if let (true, Err(problems)) = (options.json, &project) {
        let problems = problems.iter().map(|problem| {
            json!({"file": problem.path, "line": problem.line.as_ref().map(|(number, _)| number), "message": problem.message})
        });
        options.report(&json!({"valid": false, "problems": problems.collect::<Vec<_>>()}), String::new)?;
    }
    let Project { config, sagas } = project?;
    super::open(&config.database, &environment)?;
    // Another process's configuration may have the route, so this is no error.
    for (name, definition) in &sagas {
        let topics: BTreeSet<_> = definition.topics().collect();
        for topic in topics
            .into_iter()
            .filter(|topic| !config.routes.iter().any(|route| route.takes_from_outbox(topic)))
        {
            eprintln!(
                "warning: no route here takes the topic `{topic}`, to which the saga `{name}` sends commands"
            );
        }
    }
    let routes: Vec<_> = config.routes.iter().map(|route| &route.name).collect();
    options.report(
        &json!({"valid": true, "problems": [], "routes": routes, "sagas": sagas.keys().collect::<Vec<_>>()}),
        || {
            format!(
                "{} is valid: {}, {}.",
                options.config.display(),
                count(routes.len(), "route"),
                count(sagas.len(), "saga")
            )
        },
    )
}
