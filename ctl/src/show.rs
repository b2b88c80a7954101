//! Hosts as tables and as JSON. Every cell passes through `text::plain`, because hosts choose what is in them.

use std::collections::BTreeMap;

use anyhow::Result;
use billet_api::identity::record::Record;
use billet_api::text;
use billet_api::trust::Attestation;
use billet_server::client::review::{Entry, State};
use ipnet::IpNet;
use serde_json::{Value, json};

use crate::io;

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum ListFormat {
    Table,
    Wide,
    Json,
    Yaml,
}

pub fn record(record: &Record, compared: bool, json: bool) {
    if json {
        return io::json(&record_json(record));
    }
    let verdict = if compared {
        "good, and the fingerprint matches"
    } else {
        "good; now compare the fingerprint with the machine's"
    };
    let mut rows = vec![row("Name", &record.name), row("Signature", verdict)];
    rows.extend(record.unsigned().iter().map(|part| row("Not signed", part)));
    table(&[rows, record_rows(record)].concat());
}

pub fn entry(entry: &Entry, json: bool) {
    if json {
        return io::json(&entry_json(entry));
    }
    let mut rows = vec![row("Name", &entry.name), row("State", state(entry))];
    rows.extend(entry.cause.as_ref().map(|cause| row("Cause", cause)));
    rows.extend([row("Node", node(entry)), row("Seen", seen(entry))]);
    rows.extend(entry.source.map(|source| row("From", source)));
    rows.extend(attestation_rows(entry));
    rows.extend(entry.record.iter().flat_map(record_rows));
    if let Some(host) = &entry.unverified {
        rows.extend(setting_rows(host.instance_group.as_deref(), &host.pod_cidrs, &host.labels));
    }
    rows.retain(|row| !row[1].is_empty());
    table(&rows);
}

pub fn attestation_rows(entry: &Entry) -> Vec<Vec<String>> {
    let Some(Attestation { faults, release, inherited, .. }) = &entry.attestation else { return Vec::new() };
    let past = if *inherited { ", with a STATE that has been unencrypted" } else { "" };
    match &faults[..] {
        [] => vec![row("Attestation", format!("passed: release {}{past}", text::list(release)))],
        faults => faults.iter().map(|fault| row("Attestation", format!("FAILED: {fault}"))).collect(),
    }
}

pub fn list(entries: &[Entry], format: ListFormat) -> Result<()> {
    const HEAD: [&str; 13] = [
        "NAME",
        "STATE",
        "NODE",
        "FINGERPRINT",
        "FROM",
        "SEEN",
        "GROUP",
        "SERIAL",
        "MACHINE",
        "CPUS",
        "MEMORY",
        "KEY",
        "VERSION",
    ];
    let all = || entries.iter().map(entry_json).collect::<Value>();
    match format {
        ListFormat::Json => io::json(&all()),
        ListFormat::Yaml => io::print(&serde_saphyr::to_string(&visible(all()))?),
        _ if entries.is_empty() => io::remark("note", "no host is approved or has announced itself"),
        _ => {
            let mut rows: Vec<Vec<String>> =
                [HEAD.map(String::from).to_vec()].into_iter().chain(entries.iter().map(cells)).collect();
            for row in &mut rows {
                row.resize(if format == ListFormat::Wide { HEAD.len() } else { 6 }, String::new());
                row.iter_mut().filter(|cell| cell.is_empty()).for_each(|cell| cell.push('-'));
            }
            table(&rows);
            let faults = entries.iter().filter(|entry| entry.state == State::Approved);
            faults
                .filter_map(|entry| Some(format!("{}: {}", entry.name, entry.cause.as_ref()?)))
                .for_each(|fault| io::remark("warning", &fault));
            for entry in entries.iter().filter(|entry| entry.has_host) {
                if let Some(fault) = entry.attestation.as_ref().and_then(|verdict| verdict.faults.first()) {
                    io::remark("warning", &format!("{} has failed attestation: {fault}", entry.name));
                }
            }
        }
    }
    Ok(())
}

/// YAML leaves such characters as a right-to-left override unescaped.
fn visible(value: Value) -> Value {
    match value {
        Value::String(chosen) => text::plain(&chosen).into(),
        Value::Array(items) => items.into_iter().map(visible).collect(),
        Value::Object(fields) => fields.into_iter().map(|(key, value)| (text::plain(&key), visible(value))).collect(),
        other => other,
    }
}

fn cells(entry: &Entry) -> Vec<String> {
    let fingerprint = entry.record.as_ref().map(|record| record.fingerprint().to_string()).unwrap_or_default();
    let source = entry.source.map(|source| source.to_string()).unwrap_or_default();
    let mut cells = vec![entry.name.clone(), state(entry), node(entry).into(), fingerprint, source, seen(entry)];
    cells.extend(entry.unverified.as_ref().and_then(|host| host.instance_group.clone()));
    if let Some(record) = &entry.record {
        let facts = &record.statement.facts;
        cells.extend([
            record.instance_group.clone().unwrap_or_default(),
            facts.best_serial().into(),
            facts.product.clone(),
            facts.cpus.to_string(),
            format!("{} MiB", facts.memory_bytes >> 20),
            if facts.volatile_key { "in memory" } else { "on disk" }.into(),
            facts.image.version.clone(),
        ]);
    }
    cells
}

fn record_json(record: &Record) -> Value {
    json!({
        "name": record.name,
        "proposedName": record.statement.name,
        "fingerprint": record.fingerprint(),
        "instanceGroup": record.instance_group,
        "podCIDRs": record.pod_cidrs,
        "labels": record.labels,
        "annotations": record.annotations,
        "taints": record.taints().unwrap_or_default(),
        "facts": record.statement.facts,
    })
}

pub fn entry_json(entry: &Entry) -> Value {
    let mut value = entry.record.as_ref().map_or_else(|| json!({ "name": entry.name }), record_json);
    if let Some(host) = &entry.unverified {
        (value["instanceGroup"], value["podCIDRs"]) = (json!(host.instance_group), json!(host.pod_cidrs));
        value["labels"] = json!(host.labels);
    }
    value["state"] = json!(entry.state);
    value["cause"] = json!(entry.cause);
    value["attestation"] = json!(entry.attestation);
    value["ready"] = json!(entry.ready);
    value["source"] = json!(entry.source);
    value["lastSeen"] = json!(entry.last_seen);
    value
}

fn record_rows(record: &Record) -> Vec<Vec<String>> {
    let proposed = if record.statement.name == record.name { "" } else { record.statement.name.as_str() };
    let mut rows = vec![row("Fingerprint", record.fingerprint()), row("Proposed name", proposed)];
    rows.extend(setting_rows(record.instance_group.as_deref(), &record.pod_cidrs, &record.labels));
    rows.push(row("Taints", text::list(record.taints().unwrap_or_default())));
    rows.push(row("Replaces", text::list(record.replaces())));
    rows.extend(record.statement.facts.rows().into_iter().map(|(title, value)| row(title, value)));
    rows.retain(|row| !row[1].is_empty());
    rows
}

fn setting_rows(group: Option<&str>, ranges: &[IpNet], labels: &BTreeMap<String, String>) -> [Vec<String>; 3] {
    [
        row("Instance group", group.unwrap_or_default()),
        row("Pod ranges", text::list(ranges)),
        row("Labels", text::list(labels.iter().map(|(key, value)| format!("{key}={value}")))),
    ]
}

pub fn row(title: &str, value: impl ToString) -> Vec<String> {
    vec![title.into(), value.to_string()]
}

fn state(entry: &Entry) -> String {
    json!(entry.state).as_str().unwrap_or_default().into()
}

fn node(entry: &Entry) -> &'static str {
    entry.ready.map_or("-", |ready| if ready { "Ready" } else { "NotReady" })
}

pub fn seen(entry: &Entry) -> String {
    match entry.last_seen.map(|then| billet_server::now().saturating_sub(then) / 60) {
        None => "-".into(),
        Some(minutes @ ..120) => format!("{minutes}m ago"),
        Some(minutes @ ..2880) => format!("{}h ago", minutes / 60),
        Some(minutes) => format!("{}d ago", minutes / 1440),
    }
}

pub fn table(rows: &[Vec<String>]) {
    let rows: Vec<Vec<String>> =
        rows.iter().map(|row| row.iter().map(|cell| text::brief(cell, 400)).collect()).collect();
    let width = |column: usize| rows.iter().filter_map(|row| row.get(column)).map(|cell| cell.chars().count()).max();
    let widths: Vec<usize> = (0..).map_while(width).collect();
    for row in &rows {
        let line: String = row.iter().zip(&widths).map(|(cell, width)| format!("{cell:width$}  ")).collect();
        say!("{}", line.trim_end());
    }
}
