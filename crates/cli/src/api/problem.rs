//! The API's errors.

use axum::{
    body::Body,
    http::{HeaderValue, StatusCode, header},
    response::{IntoResponse, Response},
};
use estorno_engine::orchestrator::{PostError, StartError};

use crate::failure::Failure;

pub const SAFE_TO_REPEAT: &str = "; it is safe to repeat this request";

pub struct Problem(pub estorno_protocol::Problem);

/// Goes with the response, for the console to show as a page.
#[derive(Clone)]
pub struct Detail(pub String);

impl Problem {
    pub fn new(status: StatusCode, detail: impl ToString) -> Self {
        Self(estorno_protocol::Problem::new(status, detail.to_string()))
    }

    pub fn bad_request(detail: impl ToString) -> Self {
        Self::new(StatusCode::BAD_REQUEST, detail)
    }
}

impl IntoResponse for Problem {
    fn into_response(self) -> Response {
        let detail = Detail(self.0.detail.clone());
        let mut response = self.0.response().map(Body::from);
        response.extensions_mut().insert(detail);
        if response.status() == StatusCode::UNAUTHORIZED {
            response.headers_mut().insert(header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
        }
        if response.status() == StatusCode::TOO_MANY_REQUESTS {
            response.headers_mut().insert(header::RETRY_AFTER, HeaderValue::from_static("5"));
        }
        response
    }
}

impl From<estorno_store::Error> for Problem {
    fn from(error: estorno_store::Error) -> Self {
        Failure::from(error).into()
    }
}

impl From<Failure> for Problem {
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::Usage(messages) => Self::bad_request(messages.join("\n")),
            Failure::Missing(detail) => Self::new(StatusCode::NOT_FOUND, detail),
            Failure::Failed(detail) => Self::new(StatusCode::CONFLICT, detail),
            Failure::Unavailable(cause) => {
                Self::new(StatusCode::SERVICE_UNAVAILABLE, format!("{cause}{SAFE_TO_REPEAT}"))
            }
            Failure::Broken(detail) => Self::new(StatusCode::INTERNAL_SERVER_ERROR, detail),
            Failure::Found => unreachable!("only a command prints a report"),
        }
    }
}

impl From<StartError> for Problem {
    fn from(error: StartError) -> Self {
        let status = match error {
            StartError::UnknownName(_) => StatusCode::NOT_FOUND,
            StartError::Invalid(_) => StatusCode::BAD_REQUEST,
            StartError::OtherInput => StatusCode::UNPROCESSABLE_ENTITY,
            StartError::Overloaded(_) => StatusCode::TOO_MANY_REQUESTS,
            StartError::Store(error) => return error.into(),
        };
        Self::new(status, error.to_string())
    }
}

impl From<PostError> for Problem {
    fn from(error: PostError) -> Self {
        match error {
            PostError::NoSaga => Self::new(StatusCode::NOT_FOUND, error.to_string()),
            PostError::Invalid(cause) => Self::bad_request(cause),
            PostError::Store(error) => error.into(),
        }
    }
}
