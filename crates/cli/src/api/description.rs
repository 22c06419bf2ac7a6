//! What `/openapi.json` says of every operation alike.

use serde::Serialize;
use serde_json::{Value, json};
use utoipa::{OpenApi, ToSchema, openapi};

/// An error, as in RFC 9457.
#[derive(Serialize, ToSchema)]
struct Problem {
    r#type: String,
    title: String,
    status: u16,
    /// The cause, and what to do.
    detail: String,
}

#[derive(OpenApi)]
#[openapi(
    info(
        title = "Estorno",
        description = "Start sagas, and inspect and repair whatever needs an operator. Any node answers any request. \
                       A list that has more gives `next`: pass it as `cursor`, with the same filter."
    ),
    components(schemas(Problem))
)]
struct Common;

const ERRORS: [(&str, &str); 7] = [
    ("400", "The request is invalid."),
    ("401", "The token is missing or wrong."),
    ("403", "The token can only read; or there is none, and the request is not from this machine."),
    ("404", "What the request names does not exist."),
    ("413", "The body is over 1 MiB."),
    ("500", "The database refused a statement, as it does when the role lacks a grant."),
    ("503", "A database is unavailable, or the node is full. It is safe to repeat the request."),
];

pub fn complete(guarded: openapi::OpenApi, probes: openapi::OpenApi) -> Value {
    let open = Vec::from_iter(probes.paths.paths.keys().cloned());
    let mut all = json!(Common::openapi().merge_from(guarded).merge_from(probes));
    all["components"]["securitySchemes"] = json!({"token": {"type": "http", "scheme": "bearer"}});
    // A node on loopback may have no token.
    all["security"] = json!([{"token": []}, {}]);
    for (path, item) in all["paths"].as_object_mut().expect("there are paths") {
        for (method, operation) in item.as_object_mut().expect("a path has operations") {
            if open.contains(path) {
                operation["security"] = json!([]);
            }
            let responses = operation["responses"].as_object_mut().expect("an operation has responses");
            let is_possible =
                |(status, _): &(&str, _)| !open.contains(path) && (*status != "413" || method != "get");
            for (status, meaning) in ERRORS.into_iter().filter(is_possible) {
                responses.entry(status).or_insert(json!({"description": meaning}));
            }
            for (_, error) in responses.iter_mut().filter(|(status, _)| !status.starts_with('2')) {
                error["content"] =
                    json!({"application/problem+json": {"schema": {"$ref": "#/components/schemas/Problem"}}});
            }
        }
    }
    all
}
