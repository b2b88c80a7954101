//! The JSON files that Billet stores. Each has a `version`, which is looked at before the rest.

use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::input::{self, InputError};

/// Of most such files.
pub const VERSION: u32 = 1;

/// `damaged` words a failure to parse.
pub fn parse<T: DeserializeOwned>(
    file: &str,
    json: &[u8],
    damaged: impl Fn(serde_json::Error) -> InputError,
) -> Result<T, InputError> {
    parse_up_to(VERSION, file, json, damaged)
}

fn parse_up_to<T: DeserializeOwned>(
    latest: u32,
    file: &str,
    json: &[u8],
    damaged: impl Fn(serde_json::Error) -> InputError,
) -> Result<T, InputError> {
    #[derive(Deserialize)]
    struct Head {
        version: u32,
    }

    let Head { version } = serde_json::from_slice(json).map_err(&damaged)?;
    if !(1..=latest).contains(&version) {
        return Err(InputError::new(file, "version", format!("{version} needs a later release of Billet")));
    }
    serde_json::from_slice(json).map_err(damaged)
}

/// For a file that may have been through an editor.
pub fn read<T: DeserializeOwned>(file: &str, bytes: &[u8]) -> Result<T, InputError> {
    parse(file, input::decode(file, bytes)?.as_bytes(), |error| InputError::new(file, "", error))
}

/// The same for one that holds a secret. `cause` stands in for the parser's own words, which could quote it.
pub fn read_secret<T: DeserializeOwned>(file: &str, bytes: &[u8], cause: &str) -> Result<T, InputError> {
    read_secret_up_to(VERSION, file, bytes, cause)
}

/// For a format that has had several versions, all of which `T` reads.
pub fn read_secret_up_to<T: DeserializeOwned>(
    latest: u32,
    file: &str,
    bytes: &[u8],
    cause: &str,
) -> Result<T, InputError> {
    let damaged =
        |error: serde_json::Error| InputError { line: Some(error.line()), ..InputError::new(file, "", cause) };
    parse_up_to(latest, file, input::decode_up_to(input::MAX_DUMP, file, bytes)?.as_bytes(), damaged)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Debug, PartialEq, Deserialize)]
    struct Key {
        seed: u8,
    }

    #[test]
    fn the_version_is_judged_before_the_rest_and_a_secret_is_never_quoted() {
        let outcome =
            |json: &str| read_secret::<Key>("f", json.as_bytes(), "damaged").map_err(|error| error.to_string());
        assert_eq!(outcome(r#"{"version": 1, "seed": 7, "later": 0}"#), Ok(Key { seed: 7 }));
        for (json, error) in [
            (r#"{"version": 2, "seed": {}}"#, "f: version: 2 needs a later release of Billet"),
            ("{\"version\": 1,\n\"seed\": \"secret\"}", "f:2: damaged"),
            (r#"{"seed": 7}"#, "f:1: damaged"),
        ] {
            assert_eq!(outcome(json), Err(error.into()));
        }
    }
}
