//! Hosts as tables and as JSON. Every cell passes through `text::plain`, because hosts choose what is in them.

use std::collections::BTreeMap;

use anyhow::Result;
use billet_api::identity::record::Record;
use billet_api::text;
use billet_api::trust::Attestation;
use billet_server::client::review::{Entry, State};
use billet_server::rules::config_state::ConfigState;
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
    rows.extend([row("Node", node(entry)), row("Seen", seen(entry)), row("Release", text::list(&entry.release))]);
    rows.extend(entry.cause.is_none().then(|| row("Problem", problem(entry, 400))));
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

/// The titles, and a row for each host.
pub fn rows(entries: &[Entry], format: ListFormat) -> Vec<Vec<String>> {
    const USUAL: &str = "NAME STATE NODE FINGERPRINT FROM SEEN";
    const WIDE: &str = "GROUP SERIAL MACHINE CPUS MEMORY KEY VERSION";
    const LAST: &str = "RELEASE CONFIG PROBLEM";
    let head = [USUAL, if format == ListFormat::Wide { WIDE } else { "" }, LAST].join(" ");
    let head: Vec<String> = head.split_whitespace().map(String::from).collect();
    let row = |entry: &Entry| {
        let mut row = cells(entry);
        row.resize(head.len() - 3, String::new());
        row.extend([
            text::list(&entry.release),
            text::list(entry.config.as_ref().map(ConfigState::name)),
            problem(entry, 60),
        ]);
        row.iter_mut().filter(|cell| cell.is_empty()).for_each(|cell| cell.push('-'));
        row
    };
    [head.clone()].into_iter().chain(entries.iter().map(row)).collect()
}

fn problem(entry: &Entry, limit: usize) -> String {
    text::list(
        entry
            .first_problem(billet_server::now())
            .map(|one| format!("{}: {}", one.step, text::brief(&one.detail, limit))),
    )
}

pub fn list(entries: &[Entry], format: ListFormat) -> Result<()> {
    let all = || entries.iter().map(entry_json).collect::<Value>();
    match format {
        ListFormat::Json => io::json(&all()),
        ListFormat::Yaml => io::print(&serde_saphyr::to_string(&visible(all()))?),
        _ if entries.is_empty() => io::remark("note", "no host is approved or has announced itself"),
        _ => {
            table(&rows(entries, format));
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
    value["release"] = json!(entry.release);
    value["config"] = json!(entry.config.as_ref().map(ConfigState::name));
    value["problem"] = json!(entry.first_problem(billet_server::now()));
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
    entry.state.name().into()
}

fn node(entry: &Entry) -> &'static str {
    entry.ready.map_or("-", |ready| if ready { "Ready" } else { "NotReady" })
}

/// A call is noted only every ten minutes, so within those there may have been a later one.
pub fn seen(entry: &Entry) -> String {
    match entry.last_seen.map(|then| billet_server::now().saturating_sub(then) / 60) {
        None => "-".into(),
        Some(minutes @ ..12) => format!("<{}m ago", minutes + 1),
        Some(minutes @ ..120) => format!("{minutes}m ago"),
        Some(minutes @ ..2880) => format!("{}h ago", minutes / 60),
        Some(minutes) => format!("{}d ago", minutes / 1440),
    }
}

pub fn table(rows: &[Vec<String>]) {
    lines(rows).iter().for_each(|line| say!("{line}"));
}

pub fn lines(rows: &[Vec<String>]) -> Vec<String> {
    let rows: Vec<Vec<String>> =
        rows.iter().map(|row| row.iter().map(|cell| text::brief(cell, 400)).collect()).collect();
    let width = |column: usize| rows.iter().filter_map(|row| row.get(column)).map(|cell| cell.chars().count()).max();
    let widths: Vec<usize> = (0..).map_while(width).collect();
    let line =
        |row: &Vec<String>| row.iter().zip(&widths).map(|(cell, width)| format!("{cell:width$}  ")).collect::<String>();
    rows.iter().map(|row| line(row).trim_end().into()).collect()
}
