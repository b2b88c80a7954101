//! The machines that `--allow` names.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use billet_api::config::Mac;
use billet_api::input::{self, InputError};

pub fn read(entries: &[String]) -> Result<BTreeSet<Mac>> {
    let mut allowed = BTreeSet::new();
    for entry in entries {
        let addresses: Result<Vec<Mac>, String> = words(entry).map(str::parse).collect();
        match addresses {
            Ok(addresses) if !addresses.is_empty() => allowed.extend(addresses),
            _ if Path::new(entry).exists() => allowed.extend(in_file(entry)?),
            _ => {
                for part in entry.split(',') {
                    allowed.extend(part.trim().parse().map_or_else(|_| in_file(part), |mac| Ok(vec![mac]))?);
                }
            }
        }
    }
    Ok(allowed)
}

fn in_file(path: &str) -> Result<Vec<Mac>> {
    let (name, bytes) = crate::io::read(Path::new(path)).context("--allow takes a MAC address or a file")?;
    let mut allowed = Vec::new();
    for (index, line) in input::decode(&name, &bytes)?.replace("\r\n", "\n").split(['\n', '\r']).enumerate() {
        let fail = |cause: String| InputError { line: Some(index + 1), ..InputError::new(&name, "", cause) };
        allowed.extend(in_line(line).map_err(fail)?);
    }
    ensure!(!allowed.is_empty(), "{name}: it has no MAC address, so no machine could boot");
    Ok(allowed)
}

fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| c.is_whitespace() || ",;|/\"'()[]".contains(c)).filter(|word| !word.is_empty())
}

/// A line has addresses, and then perhaps a note. An address in the note may or may not be meant to boot.
fn in_line(line: &str) -> Result<Vec<Mac>, String> {
    let line = line.split('#').next().unwrap_or_default().trim();
    // In a spreadsheet's row with an empty first cell, and after a `;` that is meant as `#`, all is a note.
    let mut is_note = line.starts_with([',', ';']);
    let mut addresses = Vec::new();
    for word in words(line) {
        let is_like_address = word.matches([':', '-']).count() >= 4;
        match word.parse::<Mac>() {
            Ok(mac) if !is_note => addresses.push(mac),
            // Twelve digits alone are as likely a serial number.
            Ok(_) if word.len() > 12 => {
                return Err(format!(
                    "{word} is in a note; put it at the start of a line to allow it, or after # not to"
                ));
            }
            Err(cause) if !is_note && (addresses.is_empty() || is_like_address && !is_name(word)) => return Err(cause),
            _ => is_note = true,
        }
    }
    Ok(addresses)
}

/// Such as `rack-7-row-2-top`.
fn is_name(word: &str) -> bool {
    word.split([':', '-']).any(|part| part.len() > 2)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_address_on_a_line_is_taken_or_named() {
        let [a, b] = ["52:54:00:00:00:01", "52:54:00:00:00:02"];
        for (line, expected) in [
            ("A B", Ok(vec![a, b])),
            ("A,B", Ok(vec![a, b])),
            ("\"A\";\t\"B\";rack 7", Ok(vec![a, b])),
            ("A / 5254.0000.0002", Ok(vec![a, b])),
            ("A rack-7-row-2-top, asset 123456789012", Ok(vec![a])),
            ("A # replaces B", Ok(vec![a])),
            ("# A", Ok(vec![])),
            (",,", Ok(vec![])),
            ("A replaces B", Err("52:54:00:00:00:02 is in a note")),
            ("; A", Err("52:54:00:00:00:01 is in a note")),
            ("A 52:54:00:00:00", Err("\"52:54:00:00:00\" is not a MAC")),
            ("A 52:54:00:00:00:O2", Err("is not a MAC")),
            ("rack7 A", Err("\"rack7\" is not a MAC")),
        ] {
            match (in_line(&line.replace('A', a).replace('B', b)), expected) {
                (Ok(found), Ok(expected)) => assert_eq!(Vec::from_iter(found.iter().map(Mac::to_string)), expected),
                (Err(found), Err(cause)) => assert!(found.contains(cause), "{found}"),
                wrong => panic!("{line}: {wrong:?}"),
            }
        }
    }
}
