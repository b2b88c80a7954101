//! What all files that people write have in common: encodings, size limits and the shape of an error.

use std::fmt;

use serde_json::Value;

use crate::text;

/// The largest config or record that is read, in bytes.
pub const MAX_FILE: usize = 128 * 1024;
/// The largest output of another tool that is read.
pub const MAX_DUMP: usize = 16 << 20;
/// The largest manifest that is read. It holds the Hosts of 10,000 large servers.
pub const MAX_MANIFEST: usize = 256 << 20;
const MAX_DOCUMENTS: usize = 100_000;
const MAX_DEPTH: usize = 64;
const SPARE_NODES: usize = 200_000;
/// How many bytes of text the aliases in a YAML file may repeat.
const MAX_REPEATED: usize = 16 << 20;

/// A fault in a file: where it is and what is wrong.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub struct InputError {
    pub file: String,
    pub line: Option<usize>,
    /// The dotted path of the field; empty when the fault concerns the whole file.
    pub field: String,
    pub cause: String,
}

impl InputError {
    pub fn new(file: &str, field: &str, cause: impl fmt::Display) -> Self {
        Self { file: file.into(), line: None, field: field.into(), cause: cause.to_string() }
    }

    /// Describes a failure to fill a struct, with a suggestion if the cause is a misspelt key or word.
    pub(crate) fn from_serde(file: &str, path: &serde_path_to_error::Path, message: &str) -> Self {
        let field = if path.iter().next().is_some() { path.to_string() } else { String::new() };
        Self::new(file, &field, reword(message))
    }
}

impl fmt::Display for InputError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&text::plain(&self.file))?;
        if let Some(line) = self.line {
            write!(f, ":{line}")?;
        }
        if !self.field.is_empty() {
            write!(f, ": {}", text::brief(&self.field, 120))?;
        }
        write!(f, ": {}", text::brief(&self.cause, 400))
    }
}

/// Turns serde's "unknown field `x`, expected one of `a`, `b`" into advice.
fn reword(message: &str) -> String {
    let Some((what, expected)) = message.rsplit_once("`, expected ") else { return message.into() };
    let (kind, found) = match what.split_once(" `") {
        Some(("unknown field", found)) => ("key", found),
        Some(("unknown variant", found)) => ("value", found),
        _ => return message.into(),
    };
    let found: String = found.chars().take(64).collect();
    let known: Vec<&str> = expected.split('`').skip(1).step_by(2).collect();
    let listed = format!("Known {kind}s: {}", known.join(", "));
    format!("unknown {kind} `{found}`{} {listed}", text::suggestion(&found, known).unwrap_or(".".into()))
}

/// Decodes a file as editors save it: UTF-8 with or without a mark, or UTF-16 with one, and any line ending.
pub fn decode(file: &str, bytes: &[u8]) -> Result<String, InputError> {
    decode_up_to(MAX_FILE, file, bytes)
}

/// [`decode`], with another limit.
pub fn decode_up_to(limit: usize, file: &str, bytes: &[u8]) -> Result<String, InputError> {
    let (text, failed_as) = read_text(limit, file, bytes)?;
    let Some(encoding) = failed_as else { return Ok(text) };
    let line = text.find(char::REPLACEMENT_CHARACTER).map(|offset| line_at(text.as_bytes(), offset));
    Err(InputError {
        line,
        ..InputError::new(file, "", format!("this is not {encoding} text; save the file as UTF-8"))
    })
}

/// [`decode_up_to`] for a file with free text that nothing reads. A byte that is not text becomes U+FFFD.
pub fn decode_lossy(limit: usize, file: &str, bytes: &[u8]) -> Result<String, InputError> {
    Ok(read_text(limit, file, bytes)?.0)
}

/// Also returns the name of the encoding, if some bytes were not valid in it.
fn read_text(limit: usize, file: &str, bytes: &[u8]) -> Result<(String, Option<&'static str>), InputError> {
    if bytes.len() > limit {
        let limit = if limit < 1 << 20 { format!("{} KiB", limit >> 10) } else { format!("{} MiB", limit >> 20) };
        return Err(InputError::new(file, "", format!("the file is larger than the limit of {limit}")));
    }
    let (text, encoding, has_errors) = encoding_rs::UTF_8.decode(bytes);
    if text.trim().is_empty() {
        return Err(InputError::new(file, "", "the file is empty"));
    }
    Ok((text.replace("\r\n", "\n").replace('\r', "\n"), has_errors.then(|| encoding.name())))
}

/// The documents of a YAML file. What aliases expand to is bounded, so memory grows no faster than the file.
pub(crate) fn yaml<T: serde::de::DeserializeOwned>(file: &str, text: &str) -> Result<Vec<T>, InputError> {
    // Manifests have over eight bytes to a node. The rest is for small files, and for aliases.
    let nodes = SPARE_NODES + text.len() / 8;
    let options = serde_saphyr::options! {
        with_snippet: false,
        budget: serde_saphyr::budget! {
            max_depth: MAX_DEPTH,
            max_documents: MAX_DOCUMENTS,
            max_nodes: nodes,
            max_events: 3 * nodes,
            max_total_scalar_bytes: text.len() + MAX_REPEATED,
            enforce_alias_anchor_ratio: false,
        },
    };
    serde_saphyr::from_str_multiple_with_options(text, options).map_err(|error| {
        let cause = error.render_with_formatter(&serde_saphyr::UserMessageFormatter);
        InputError::new(file, "", format!("not valid YAML: {cause}"))
    })
}

/// Reads the `spec` of an object.
pub fn spec<T: serde::de::DeserializeOwned>(file: &str, spec: &Value) -> Result<T, InputError> {
    serde_path_to_error::deserialize(spec).map_err(|error| {
        let error = InputError::from_serde(file, error.path(), &error.inner().to_string());
        InputError { field: format!("spec.{}", error.field).trim_end_matches('.').into(), ..error }
    })
}

/// [`spec`] for a type that lets unknown fields pass, as what is read from a cluster must. This refuses them.
pub fn exact_spec<T: serde::de::DeserializeOwned + serde::Serialize>(
    file: &str,
    given: &Value,
) -> Result<T, InputError> {
    let read: T = spec(file, given)?;
    match dropped_field("spec", given, &serde_json::to_value(&read).unwrap_or_default()) {
        Some(field) => Err(InputError::new(file, &field, "unknown key")),
        None => Ok(read),
    }
}

fn dropped_field(path: &str, given: &Value, kept: &Value) -> Option<String> {
    match given {
        Value::Null => None,
        Value::Object(fields) => {
            fields.iter().find_map(|(key, value)| dropped_field(&format!("{path}.{key}"), value, &kept[key]))
        }
        Value::Array(items) => items
            .iter()
            .enumerate()
            .find_map(|(index, item)| dropped_field(&format!("{path}[{index}]"), item, &kept[index])),
        _ => kept.is_null().then(|| path.into()),
    }
}

/// The objects in a manifest, of any kind: YAML documents or JSON values, with each List replaced by its items.
pub fn manifest(file: &str, bytes: &[u8]) -> Result<Vec<Value>, InputError> {
    let text = decode_up_to(MAX_MANIFEST, file, bytes)?;
    // JSON values in a row, as jq prints them, are not YAML. Like kubectl, this tries JSON first.
    let documents = match serde_json::Deserializer::from_str(&text).into_iter().collect() {
        Ok(values) if text.trim_start().starts_with('{') => values,
        _ => yaml(file, &text)?,
    };
    let mut objects = Vec::new();
    unpack(documents, &mut objects);
    Ok(objects)
}

fn unpack(documents: Vec<Value>, objects: &mut Vec<Value>) {
    for mut document in documents {
        let is_list = document["kind"].as_str().is_none_or(|kind| kind.ends_with("List"));
        match document.get_mut("items") {
            Some(Value::Array(items)) if is_list => unpack(std::mem::take(items), objects),
            Some(Value::Null) if is_list => {}
            _ => objects.extend((!document.is_null()).then_some(document)),
        }
    }
}

/// Whether a file is meant as a manifest and not as TOML, going by its first line, since it may be valid as neither.
pub fn is_manifest(text: &str) -> bool {
    let first = text.lines().map(str::trim).find(|line| !line.is_empty() && !line.starts_with('#')).unwrap_or_default();
    let separator = first.chars().find(|c| matches!(c, ':' | '=' | '[' | '#'));
    first.starts_with(['{', '%']) || first.starts_with("---") || separator == Some(':')
}

/// The number of the line that holds a byte offset, counted from 1.
pub(crate) fn line_at(bytes: &[u8], offset: usize) -> usize {
    1 + bytes.iter().take(offset).filter(|byte| **byte == b'\n').count()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_way_of_saving_reads_the_same() {
        let wide = |mark: [u8; 2], unit: fn(u16) -> [u8; 2]| {
            mark.into_iter().chain("a\r\né\r\n".encode_utf16().flat_map(unit)).collect::<Vec<u8>>()
        };
        for saved in [
            "a\né\n".into(),
            "\u{feff}a\r\né\r\n".into(),
            "a\ré\r".into(),
            wide([0xff, 0xfe], u16::to_le_bytes),
            wide([0xfe, 0xff], u16::to_be_bytes),
        ] {
            assert_eq!(decode("f", &saved).unwrap(), "a\né\n");
        }
    }

    #[test]
    fn unreadable_files_say_why() {
        for (bytes, error) in [
            (b" \n".to_vec(), "f: the file is empty"),
            (vec![b'a'; MAX_FILE + 1], "f: the file is larger than the limit of 128 KiB"),
            (b"a\nb\xe9".to_vec(), "f:2: this is not UTF-8 text; save the file as UTF-8"),
            (b"\xff\xfea".to_vec(), "f:1: this is not UTF-16LE text; save the file as UTF-8"),
        ] {
            assert_eq!(decode("f", &bytes).unwrap_err().to_string(), error);
        }
    }

    #[test]
    fn every_form_of_a_manifest_gives_the_same_objects() {
        let expected = [serde_json::json!({ "kind": "A", "n": [1] }), serde_json::json!({ "kind": "B", "n": [1] })];
        for form in [
            "kind: A\nn: [1]\n---\nkind: B\nn: [1]",
            "# two\n---\n{kind: A, n: [1]}\n---\n---\nkind: B\nn: [1]\n...\n",
            "kind: List\nitems:\n- {kind: A, n: &one [1]}\n- {kind: B, n: *one}",
            "kind: List\nitems:\n- &a {kind: A, n: [1]}\n- {<<: *a, kind: B}\n---\nkind: List\nitems:",
            "kind: List\nitems:\n- {kind: AList, items: [{kind: A, n: [1]}]}\n- {kind: B, n: [1]}",
            r#"{"kind": "List", "items": [{"kind": "A", "n": [1]}, {"kind": "B", "n": [1]}]}"#,
            "{\n\t\"kind\": \"A\", \"n\": [1]\n}\n{\"kind\": \"B\", \"n\": [1]}",
        ] {
            assert!(is_manifest(form), "{form}");
            assert_eq!(manifest("f", form.as_bytes()).unwrap(), expected, "{form}");
        }
        assert_eq!(manifest("f", b"kind: Basket\nitems: [1, 2]").unwrap().len(), 1);
    }

    #[test]
    fn toml_is_no_manifest_whatever_it_quotes() {
        for text in ["version = 1", "# kind: Fleet\n[enrol] # a: b", "url = 'https://a'\npod = '''\nkind: Pod\n'''"] {
            assert!(!is_manifest(text), "{text}");
        }
    }

    #[test]
    fn a_manifest_may_have_a_document_for_each_of_ten_thousand_hosts() {
        let host = "---\nkind: Host\nmetadata:\n  name: a\n  namespace: kops-system\nspec:\n  instanceGroup: edge\n";
        assert_eq!(manifest("f", host.repeat(10_001).as_bytes()).unwrap().len(), 10_001);
    }

    #[test]
    fn aliases_and_nesting_are_bounded() {
        let doubling = (1..40).map(|level| format!("a{level}: &a{level} [*a{0}, *a{0}]\n", level - 1));
        let wide = format!("a: &a {}\nb: [{}]", "x".repeat(1 << 16), "*a,".repeat(10_000));
        let deep = "{\"a\":".repeat(100_000);
        for bomb in [format!("a0: &a0 x\n{}", String::from_iter(doubling)), wide, deep, "- ".repeat(100_000)] {
            assert!(manifest("f", bomb.as_bytes()).is_err(), "{}", &bomb[..40]);
        }
    }
}
