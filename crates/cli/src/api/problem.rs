//! The API's errors.

use axum::{
    body::Body,
    http::{HeaderValue, StatusCode, header},
    response::{IntoResponse, Response},
};
use estorno_engine::orchestrator::StartError;

pub struct Problem(pub estorno_protocol::Problem);

impl Problem {
    pub fn new(status: StatusCode, detail: impl Into<String>) -> Self {
        Self(estorno_protocol::Problem::new(status, detail))
    }
}

impl IntoResponse for Problem {
    fn into_response(self) -> Response {
        let mut response = self.0.response().map(Body::from);
        if response.status() == StatusCode::UNAUTHORIZED {
            response.headers_mut().insert(header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
        }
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
