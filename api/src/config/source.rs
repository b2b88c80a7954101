//! Reads config sources and lays one over another.

use toml::de::{DeTable, DeValue};
use toml::{Table, Value};

use super::{Config, VERSION};
use crate::input::{self, InputError};

/// One source of settings, valid by itself.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Source {
    table: Table,
    config: Config,
}

impl Source {
    /// Reads a site config file. `file` names it in errors.
    pub fn parse(file: &str, bytes: &[u8]) -> Result<Self, InputError> {
        let text = input::decode(file, bytes)?;
        let table: Table = text.parse().map_err(|error: toml::de::Error| {
            let line = error.span().map(|span| input::line_at(text.as_bytes(), span.start));
            let key = line.and_then(|line| text.lines().nth(line - 1)?.split_once('=')).map_or("", |(key, _)| key);
            InputError { line, ..InputError::new(file, key.trim(), format!("not valid TOML: {}", error.message())) }
        })?;
        let version = |cause: String| InputError::new(file, "version", cause);
        match table.get("version") {
            Some(Value::Integer(found)) if *found == i64::from(VERSION) => Self::from_table(file, table),
            Some(found) => Err(version(format!("this release reads `version = {VERSION}`, not {found}"))),
            // A misspelt or misplaced `version` is better reported as the unknown key that it is.
            None => Self::from_table(file, table)
                .and(Err(version(format!("missing: start the file with `version = {VERSION}`")))),
        }
        .map_err(|error| InputError { line: line_of(&text, &error.field), ..error })
    }

    /// Reads the `billet.*` words of a kernel command line, such as `billet.enrol.servers=https://a,https://b`.
    pub fn from_kernel_arguments(command_line: &str) -> Result<Self, InputError> {
        const ORIGIN: &str = "kernel command line";
        let mut all = Table::new();
        for word in command_line.split_whitespace().filter_map(|word| word.strip_prefix("billet.")) {
            let (path, text) = word.split_once('=').ok_or_else(|| InputError::new(ORIGIN, word, "has no value"))?;
            if path.split('.').count() > 8 {
                return Err(InputError::new(ORIGIN, path, "no key is nested this deeply"));
            }
            let attempt = |value: Value| {
                let nest = |inner: Value, key: &str| Value::Table(Table::from_iter([(key.to_owned(), inner)]));
                let table: Table = path.rsplit('.').fold(value, nest).try_into().unwrap_or_default();
                typed(ORIGIN, &table).map(|_| table)
            };
            // The key decides the type: a word, a TOML value such as `true`, or a list with commas.
            let list = Value::Array(text.split(',').filter(|item| !item.is_empty()).map(Value::from).collect());
            let table = match text.parse().ok().and_then(|value| attempt(value).ok()) {
                Some(table) => table,
                None => match attempt(text.into()) {
                    Err(error) if error.cause.contains("expected a sequence") => attempt(list)?,
                    result => result?,
                },
            };
            merge(&mut all, &table);
        }
        Self::from_table(ORIGIN, all)
    }

    /// Lays `later` over this source: tables merge, and everything else is replaced. `origin` names `later` in errors.
    pub fn overlay(&self, origin: &str, later: &Self) -> Result<Self, InputError> {
        let mut table = self.table.clone();
        merge(&mut table, &later.table);
        Self::from_table(origin, table)
    }

    pub fn config(&self) -> &Config {
        &self.config
    }

    fn from_table(file: &str, table: Table) -> Result<Self, InputError> {
        let config = typed(file, &table)?;
        config.check().map_err(|(field, cause)| InputError::new(file, &field, cause))?;
        Ok(Self { table, config })
    }
}

fn typed(file: &str, table: &Table) -> Result<Config, InputError> {
    serde_path_to_error::deserialize(table.clone())
        .map_err(|error| InputError::from_serde(file, error.path(), error.inner().message()))
}

fn merge(base: &mut Table, later: &Table) {
    for (key, value) in later {
        match (base.get_mut(key), value) {
            (Some(Value::Table(base)), Value::Table(later)) => merge(base, later),
            _ => drop(base.insert(key.clone(), value.clone())),
        }
    }
}

/// The line of a field such as `network.links[0].mtu`, or of the nearest part of it that the text has.
fn line_of(text: &str, field: &str) -> Option<usize> {
    let root = DeValue::Table(DeTable::parse(text).ok()?.into_inner());
    let (mut value, mut offset) = (&root, None);
    for step in field.split(['.', '[']) {
        let next = match step.strip_suffix(']').and_then(|index| index.parse::<usize>().ok()) {
            Some(index) => value.get(index),
            None => value.get(step),
        };
        let Some(next) = next else { break };
        (value, offset) = (next.get_ref(), Some(next.span().start));
    }
    offset.map(|offset| input::line_at(text.as_bytes(), offset))
}
