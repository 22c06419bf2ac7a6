//! Errors as `application/problem+json`.

use axum::{
    http::{HeaderValue, StatusCode, header},
    response::{IntoResponse, Response},
};
use estorno_engine::orchestrator::StartError;
use serde_json::json;

pub struct Problem {
    status: StatusCode,
    detail: String,
}

impl Problem {
    pub fn new(status: StatusCode, detail: impl Into<String>) -> Self {
        Self { status, detail: detail.into() }
    }
}

impl IntoResponse for Problem {
    fn into_response(self) -> Response {
        let Self { status, detail } = self;
        let body = json!({"type": "about:blank", "title": status.canonical_reason(), "status": status.as_u16(), "detail": detail});
        let mut response =
            (status, [(header::CONTENT_TYPE, "application/problem+json")], body.to_string()).into_response();
        response.headers_mut().extend(match status {
            StatusCode::UNAUTHORIZED => Some((header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"))),
            StatusCode::SERVICE_UNAVAILABLE => Some((header::RETRY_AFTER, HeaderValue::from(1))),
            _ => None,
        });
        response
    }
}

impl From<estorno_store::Error> for Problem {
    fn from(error: estorno_store::Error) -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, format!("{error}; it is safe to repeat this request"))
    }
}

impl From<StartError> for Problem {
    fn from(error: StartError) -> Self {
        let status = match error {
            StartError::UnknownName(_) => StatusCode::NOT_FOUND,
            StartError::Invalid(_) => StatusCode::BAD_REQUEST,
            StartError::OtherInput => StatusCode::UNPROCESSABLE_ENTITY,
            StartError::Store(error) => return error.into(),
        };
        Self::new(status, error.to_string())
    }
}
