//! TOML tables, as the sources of a config are laid over each other.

use serde::de::DeserializeOwned;
use toml::{Table, Value};

use crate::input::InputError;

pub(super) fn typed<T: DeserializeOwned>(file: &str, table: &Table) -> Result<T, InputError> {
    serde_path_to_error::deserialize(table.clone())
        .map_err(|error| InputError::from_serde(file, error.path(), error.inner().message()))
}

pub(super) fn merge(base: &mut Table, later: &Table) {
    for (key, value) in later {
        match (base.get_mut(key), value) {
            (Some(Value::Table(base)), Value::Table(later)) => merge(base, later),
            _ => drop(base.insert(key.clone(), value.clone())),
        }
    }
}
