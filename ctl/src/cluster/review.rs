//! Reviews the control-plane hosts that the cluster file lists and the folder of Hosts lacks.

use std::io::IsTerminal;
use std::net::IpAddr;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use billet_api::identity::Fingerprint;
use billet_api::identity::record::Record;
use billet_cluster::ClusterFile;

use crate::host::files::Reviewed;
use crate::host::{MISMATCH, collect, parse_fingerprint};
use crate::io;

/// With no fingerprints and no terminal, it does nothing.
pub fn missing(folder: &Path, file: &ClusterFile, fingerprints: &[String], patience: Duration) -> Result<()> {
    let given = fingerprints.iter().map(|text| parse_fingerprint(text)).collect::<Result<Vec<Fingerprint>>>()?;
    if given.is_empty() && !std::io::stdin().is_terminal() {
        return Ok(());
    }
    let has_any = folder.read_dir().is_ok_and(|mut entries| entries.next().is_some());
    let reviewed = if has_any { Reviewed::read(&[folder.into()], false).into_result()?.records } else { Vec::new() };
    for listed in file.control_plane.iter().filter(|listed| reviewed.iter().all(|record| record.name != listed.name)) {
        let (name, address) = (&listed.name, listed.address);
        let record = fetch(address, patience)?;
        let is_vouched_for = match &given[..] {
            [] => {
                io::remark(
                    "note",
                    &format!("{name} at {address} has no reviewed Host. It says that it is: {}", record.summary()),
                );
                parse_fingerprint(&io::ask("The fingerprint on its screen or serial port")?)? == record.fingerprint()
            }
            all => all.contains(&record.fingerprint()),
        };
        ensure!(is_vouched_for, "no fingerprint matches the record of {name} at {address}; {MISMATCH}");
        let (path, text) = (folder.join(format!("{name}.yaml")), Record { name: name.clone(), ..record }.to_yaml());
        std::fs::create_dir_all(folder)
            .and_then(|()| billet_files::create(&path, text.as_bytes(), 0o644))
            .with_context(|| format!("cannot create {}", path.display()))?;
        say!("{name} is reviewed, in {}", path.display());
    }
    Ok(())
}

fn fetch(address: IpAddr, patience: Duration) -> Result<Record> {
    let (begun, mut has_told) = (Instant::now(), false);
    loop {
        let (mut records, faults) = collect::gather(&[address.to_string()]);
        let cause = billet_api::text::list(faults.iter().map(|fault| format!("{fault:#}")));
        match records.pop() {
            Some(record) => return Ok(record),
            None if begun.elapsed() > patience => bail!("{cause}"),
            None if std::mem::replace(&mut has_told, true) => {}
            None => io::remark(
                "note",
                &format!("waiting up to {} s for the machine at {address}: {cause}", patience.as_secs()),
            ),
        }
        std::thread::sleep(Duration::from_secs(2));
    }
}
