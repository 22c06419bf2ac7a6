//! Where the next page of a list starts. A list goes on from the sort key of its last row, so rows that come and go shift nothing.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

/// Each list uses the fields that it sorts by.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct PageToken {
    #[serde(rename = "t")]
    pub(crate) time: Timestamp,
    #[serde(rename = "i")]
    pub(crate) numbers: [i64; 2],
    #[serde(rename = "n")]
    pub(crate) names: [String; 2],
}

impl PageToken {
    /// `None` if no list could have made it. A database might refuse such values.
    pub fn from_json(json: &[u8]) -> Option<Self> {
        let is_sound =
            |found: &Self| found.time >= Timestamp::UNIX_EPOCH && !found.names.concat().contains('\0');
        serde_json::from_slice(json).ok().filter(is_sound)
    }

    pub(crate) fn at(time: Timestamp, names: [&str; 2]) -> Self {
        Self { time, names: names.map(str::to_owned), numbers: [0; 2] }
    }
}

pub trait Listed {
    /// Where the list goes on after this row.
    fn page_token(&self) -> PageToken;
}
