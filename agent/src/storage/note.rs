//! `data.json`

use serde::{Deserialize, Serialize};

use crate::model::state::Stored;

/// What is known of DATA, and what the next boot is to erase of it. A missing file orders nothing.
#[derive(Default, Serialize, Deserialize)]
pub struct Data {
    /// False from the making of STATE until DATA has been made for it.
    pub formatted: bool,
    /// Has the next boot delete all but etcd's data.
    #[serde(default)]
    pub to_empty: bool,
    /// Widens `to_empty` to etcd's data. A release that lacks this field still carries out the rest, and drops it.
    #[serde(default)]
    pub with_etcd: bool,
    #[serde(default)]
    pub encrypted: bool,
}

impl Stored for Data {
    const FILE: &str = "data.json";
}
