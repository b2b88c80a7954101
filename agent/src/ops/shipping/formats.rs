//! Lines as syslog and OTLP have them.

use std::time::{Duration, UNIX_EPOCH};

use billet_api::ops::log_line::Severity;
use serde_json::{Value, json};

use super::spool::Record;

pub struct Origin {
    pub host: String,
    pub fingerprint: String,
}

/// By RFC 5424. A server may write the text to a file or a terminal as it is, so it holds no control character.
pub fn syslog(origin: &Origin, record: &Record) -> String {
    const DAEMON: u8 = 3;
    let level = match record.severity {
        Severity::Error => 3,
        Severity::Warning => 4,
        Severity::Info => 6,
        Severity::Debug => 7,
    };
    let priority = 8 * if record.log == "kernel" { 0 } else { DAEMON } + level;
    let time = humantime::format_rfc3339_micros(UNIX_EPOCH + Duration::from_micros(record.microseconds.min(1 << 57)));
    let word =
        |text: &str| if text.is_empty() { "-".into() } else { text.replace(|c: char| !c.is_ascii_graphic(), "_") };
    format!(
        "<{priority}>1 {time} {} {} - - - {}",
        word(&origin.host),
        word(&record.log),
        billet_api::text::plain(&record.text)
    )
}

/// An ExportLogsServiceRequest in OTLP's JSON, with a resource for each log.
pub fn otlp(origin: &Origin, records: &[Record]) -> Value {
    let entry = |record: &Record| {
        let (number, text) = match record.severity {
            Severity::Error => (17, "ERROR"),
            Severity::Warning => (13, "WARN"),
            Severity::Info => (9, "INFO"),
            Severity::Debug => (5, "DEBUG"),
        };
        let time = format!("{}000", record.microseconds);
        json!({ "timeUnixNano": time, "severityNumber": number, "severityText": text, "body": { "stringValue": record.text } })
    };
    let resource = |run: &[Record]| {
        let log = run.first().map_or("", |record| &record.log);
        let attributes = [("service.name", log), ("host.name", &origin.host), ("host.id", &origin.fingerprint)];
        let attributes = attributes.map(|(key, value)| json!({ "key": key, "value": { "stringValue": value } }));
        json!({ "resource": { "attributes": attributes }, "scopeLogs": [{ "logRecords": Value::from_iter(run.iter().map(entry)) }] })
    };
    json!({ "resourceLogs": Value::from_iter(records.chunk_by(|a, b| a.log == b.log).map(resource)) })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_cannot_forge_a_header_or_act_on_a_terminal() {
        let origin = Origin { host: String::new(), fingerprint: "F".into() };
        let record =
            |log: &str, severity| Record { microseconds: 1_500_000, log: log.into(), severity, text: "a\n\x1b".into() };
        let lines =
            [record("kernel", Severity::Info), record("a b", Severity::Error)].map(|record| syslog(&origin, &record));
        let start = "1 1970-01-01T00:00:01.500000Z -";
        assert_eq!(
            lines,
            [format!("<6>{start} kernel - - - a\\n\\u{{1b}}"), format!("<27>{start} a_b - - - a\\n\\u{{1b}}")]
        );
    }
}
