//! Reads config sources and lays one over another.

use std::collections::BTreeMap;

use serde::de::DeserializeOwned;
use toml::de::{DeTable, DeValue};
use toml::{Table, Value};

use super::fault::Fault;
use super::policy::may_be_unsigned;
use super::table::{merge, typed};
use super::{Config, VERSION, kernel_arguments, parse_toml};
use crate::input::{self, InputError};

/// One source of settings, or several laid over each other.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Source {
    table: Table,
    config: Config,
    /// The file as written, if it is one file.
    text: String,
}

/// A value in force, and the source that gave it.
#[derive(Debug, Clone, PartialEq, serde::Serialize)]
pub struct Setting {
    pub key: String,
    pub value: Value,
    pub source: String,
}

impl Source {
    /// Reads a site config that must stand by itself. `file` names it in errors.
    pub fn parse(file: &str, bytes: &[u8]) -> Result<Self, InputError> {
        let source = Self::parse_part(file, bytes)?;
        source.config.check_complete().map_err(|fault| source.locate(file, fault))?;
        Ok(source)
    }

    /// Reads a site config that may leave keys to other sources, such as the id of a VLAN that it gives an address.
    pub fn parse_part(file: &str, bytes: &[u8]) -> Result<Self, InputError> {
        let (source, text) = read_versioned(file, bytes, |table| Self::from_table(file, table))?;
        Ok(Self { text, ..source })
    }

    /// Reads the `billet.*` words of a kernel command line, and `ip=`, `bond=`, `vlan=` and their like.
    pub fn from_kernel_arguments(command_line: &str) -> Result<Self, InputError> {
        Self::from_table(kernel_arguments::ORIGIN, kernel_arguments::read(command_line)?)
    }

    /// Lays sources over each other, in order: tables merge, and everything else is replaced. A fault is put down to
    /// the source that brings it about.
    pub fn stack(sources: &[(&str, &Self)]) -> Result<Self, InputError> {
        Self::stack_checked(sources, Config::check_complete)
    }

    /// The same, where still other sources may supply what is missing.
    pub fn stack_parts(sources: &[(&str, &Self)]) -> Result<Self, InputError> {
        Self::stack_checked(sources, |_| Ok(()))
    }

    pub(super) fn stack_checked(
        sources: &[(&str, &Self)],
        check: impl Fn(&Config) -> Result<(), Fault>,
    ) -> Result<Self, InputError> {
        let first = |count: usize| {
            let mut table = Table::new();
            sources.iter().take(count).for_each(|(_, source)| merge(&mut table, &source.table));
            let all = Self::from_table("", table).map_err(|error| (error.field, error.cause))?;
            check(&all.config).map(|()| all)
        };
        first(sources.len()).map_err(|fault| {
            let culprit = (0..sources.len()).rev().find(|count| first(*count).err().as_ref() != Some(&fault));
            let (origin, source) = sources[culprit.unwrap_or(0)];
            source.locate(origin, fault)
        })
    }

    /// Every value that is in force when sources are laid over each other, by key.
    pub fn settings(sources: &[(&str, &Self)]) -> Vec<Setting> {
        let mut all: BTreeMap<String, Setting> = BTreeMap::new();
        for (origin, source) in sources {
            for (key, value) in leaves("", &source.table).into_iter().filter(|(key, _)| key != "version") {
                let is_below =
                    |inner: &str, outer: &str| inner.strip_prefix(outer).is_some_and(|rest| rest.starts_with('.'));
                all.retain(|other, _| !is_below(other, &key) && !is_below(&key, other));
                all.insert(key.clone(), Setting { key, value, source: (*origin).into() });
            }
        }
        all.into_values().collect()
    }

    /// What is left of a source that nothing vouches for, and the keys that are not.
    pub fn without_trust(&self, file: &str) -> Result<(Self, Vec<String>), InputError> {
        let mut table = self.table.clone();
        table.retain(|section, value| match value {
            Value::Table(inner) => {
                inner.retain(|key, _| may_be_unsigned(&format!("{section}.{key}")));
                !inner.is_empty()
            }
            _ => may_be_unsigned(section),
        });
        let dropped =
            leaves("", &self.table).into_iter().map(|(key, _)| key).filter(|key| !may_be_unsigned(key)).collect();
        Ok((Self { text: self.text.clone(), ..Self::from_table(file, table)? }, dropped))
    }

    pub fn config(&self) -> &Config {
        &self.config
    }

    /// As a file that [`Source::parse_part`] reads back. It has no comments.
    pub fn to_text(&self) -> String {
        let mut table = self.table.clone();
        table.insert("version".into(), VERSION.into());
        table.to_string()
    }

    pub(super) fn locate(&self, file: &str, (field, cause): Fault) -> InputError {
        InputError { line: line_of(&self.text, &field), ..InputError::new(file, &field, cause) }
    }

    fn from_table(file: &str, table: Table) -> Result<Self, InputError> {
        let config: Config = typed(file, &table)?;
        config.check().map_err(|(field, cause)| InputError::new(file, &field, cause))?;
        Ok(Self { table, config, text: String::new() })
    }
}

/// Also returns the text. Errors get the line of their field.
fn read_versioned<T>(
    file: &str,
    bytes: &[u8],
    read: impl Fn(Table) -> Result<T, InputError>,
) -> Result<(T, String), InputError> {
    let text = input::decode(file, bytes)?;
    let table = parse_toml(file, &text)?;
    let version = |cause: String| InputError::new(file, "version", cause);
    let value = match table.get("version") {
        Some(Value::Integer(found)) if *found == i64::from(VERSION) => read(table),
        Some(found) => Err(version(format!("this release reads `version = {VERSION}`, not {found}"))),
        // A misspelt or misplaced `version` is better reported as the unknown key that it is.
        None => read(table).and(Err(version(format!("missing: start the file with `version = {VERSION}`")))),
    };
    let value = value.map_err(|error| InputError { line: line_of(&text, &error.field), ..error })?;
    Ok((value, text))
}

/// Reads another kind of TOML file as a site config is read. `check` gives the field and the cause of a fault.
pub fn read_toml<T: DeserializeOwned>(
    file: &str,
    bytes: &[u8],
    check: impl Fn(&T) -> Result<(), (String, String)>,
) -> Result<T, InputError> {
    let read = |table: Table| {
        let value = typed(file, &table)?;
        check(&value).map(|()| value).map_err(|(field, cause)| InputError::new(file, &field, cause))
    };
    Ok(read_versioned(file, bytes, read)?.0)
}

/// The values that are not tables, by their dotted keys.
fn leaves(prefix: &str, table: &Table) -> Vec<(String, Value)> {
    let entry = |(key, value): (&String, &Value)| {
        let bare = key.chars().all(|c| c.is_ascii_alphanumeric() || c == '_' || c == '-');
        let path = if bare { format!("{prefix}{key}") } else { format!("{prefix}{key:?}") };
        match value {
            Value::Table(inner) => leaves(&format!("{path}."), inner),
            _ => vec![(path, value.clone())],
        }
    };
    table.iter().flat_map(entry).collect()
}

/// The line of a field such as `network.links[0].mtu`, or of the nearest part of it that the text has.
fn line_of(text: &str, field: &str) -> Option<usize> {
    let root = DeValue::Table(DeTable::parse(text).ok()?.into_inner());
    let (mut value, mut rest, mut offset) = (&root, field, None);
    loop {
        let step = match (value, rest.strip_prefix('[').and_then(|inside| inside.split_once(']'))) {
            (_, Some((index, after))) => {
                index.parse::<usize>().ok().and_then(|index| value.get(index)).zip(Some(after))
            }
            // A key may have dots in it, so the longest that fits is the one.
            (DeValue::Table(table), None) => table
                .iter()
                .filter_map(|(key, inner)| Some((inner, rest.strip_prefix(&**key.get_ref())?)))
                .filter(|(_, after)| after.is_empty() || after.starts_with(['.', '[']))
                .min_by_key(|(_, after)| after.len()),
            _ => None,
        };
        let Some((next, after)) = step else { return offset.map(|offset| input::line_at(text.as_bytes(), offset)) };
        (value, rest, offset) = (next.get_ref(), after.strip_prefix('.').unwrap_or(after), Some(next.span().start));
    }
}
