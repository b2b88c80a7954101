//! `billet host approve` with a list.

use std::collections::HashMap;

use anyhow::{Context, Result, bail, ensure};
use billet_api::identity::Fingerprint;
use billet_api::identity::record::Record;

use super::Approve;
use crate::host::list::{self, List, Row};
use crate::host::{collect, entries};
use crate::{ClusterArgs, io};

/// A fault in the list approves nobody. A host that cannot be approved does not hold up the others.
pub fn approve(cluster: &ClusterArgs, args: &Approve, file: &str, bytes: &[u8]) -> Result<()> {
    let List { rows, notes } = list::read(file, bytes)?;
    notes.iter().for_each(|note| io::remark("warning", &note.to_string()));
    let (mut known, faults) = collect::gather(&args.records);
    faults.into_iter().try_for_each(Err)?;
    if args.records.is_empty() {
        known.extend(entries(cluster)?.into_iter().filter_map(|entry| entry.record));
    }
    let known: HashMap<Fingerprint, Record> = known.into_iter().map(|record| (record.fingerprint(), record)).collect();
    let (mut records, mut failed): (Vec<(usize, Record)>, usize) = (Vec::new(), 0);
    let mut fail = |line: usize, error: anyhow::Error| {
        io::remark("error", &format!("{file}:{line}: {error:#}"));
        failed += 1;
    };
    let mut named_at = HashMap::new();
    for row in &rows {
        match resolve(row, &known, args) {
            Ok(record) => match named_at.insert(record.name.to_string(), row.line) {
                Some(line) => bail!("{file}:{}: name: line {line} comes to {} too", row.line, record.name),
                None => records.push((row.line, record)),
            },
            Err(error) => fail(row.line, error),
        }
    }
    let (lines, records): (Vec<usize>, Vec<Record>) = records.into_iter().unzip();
    if let Some(format) = args.output {
        let placed = lines.iter().zip(args.on_paper(&records)?);
        let records: Vec<Record> =
            placed.filter_map(|(line, record)| record.map_err(|error| fail(*line, error)).ok()).collect();
        // Half a manifest could be applied unnoticed.
        if records.len() == rows.len() {
            format.print(&records, true);
        }
    } else {
        args.write(cluster, &records, |index, error| fail(lines[index], error))?;
    }
    ensure!(failed == 0, "{failed} of {} hosts are not approved; the same list can be given again", rows.len());
    Ok(())
}

fn resolve(row: &Row, known: &HashMap<Fingerprint, Record>, args: &Approve) -> Result<Record> {
    let mut record = known
        .get(&row.fingerprint)
        .cloned()
        .context("fingerprint: no host has it; wait until it has announced itself, or give --records")?;
    let facts = &record.statement.facts;
    // A mismatch suggests that one column was sorted without the others, and so that the name is another machine's.
    ensure!(
        [&facts.serial, &facts.board_serial].iter().any(|own| list::is_same_serial(&row.serial, own.trim())),
        "serial: the host with this fingerprint has {:?}, not {:?}",
        facts.best_serial(),
        row.serial
    );
    record.name = row.name.clone().unwrap_or(record.name);
    record.instance_group =
        row.group.as_ref().or(args.instance_group.as_ref()).map(ToString::to_string).or(record.instance_group);
    args.mark(&mut record)?;
    Ok(record)
}
