//! Keeps a route's secrets out of its errors.

use estorno_core::{config::Route, environment::Environment, text::one_line};

/// Makes a cause fit to store and to log.
pub(crate) fn fit_to_show(cause: &str, route: &Route, environment: &Environment) -> String {
    one_line(&environment.scrub(cause, route.variables.iter().map(String::as_str)))
}
