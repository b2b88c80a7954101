//! Copies the kernel's log to a file, and names each firmware file that a driver asks for in vain.

use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::path::Path;

use billet_sys::{files, logs, paths};

use crate::model::status;

pub fn follow() -> io::Result<()> {
    let (mut log, mut record) = (File::open("/dev/kmsg")?, vec![0; 8192]);
    // The kernel gives each reader all that it still has, and an earlier child may have written that down.
    let path = Path::new(paths::LOGS).join("kernel.log");
    let mut last_written = files::attribute(&path).lines().next_back().map(String::from);
    loop {
        let length = match log.read(&mut record) {
            // Records were overwritten before they were read.
            Err(error) if error.kind() == ErrorKind::BrokenPipe => continue,
            result => result?,
        };
        let record = String::from_utf8_lossy(record.get(..length).unwrap_or_default());
        let Some((head, text)) = record.lines().next().and_then(|line| line.split_once(';')) else { continue };
        let time: u64 = head.split(',').nth(2).and_then(|microseconds| microseconds.parse().ok()).unwrap_or(0);
        let line = format!("[{:5}.{:06}] {text}", time / 1_000_000, time % 1_000_000);
        let stamp = |line: &str| line.split([']', '[']).nth(1)?.trim().parse::<f64>().ok();
        last_written.take_if(|last| stamp(last) < stamp(&line));
        if last_written.is_none() {
            let _ = logs::append(&path, format!("{line}\n").as_bytes());
        }
        if let Some((device, rest)) = text.split_once(": Direct firmware load for ") {
            let file = rest.split(' ').next().unwrap_or_default();
            status::problem(device, format!("the firmware {file} is missing; add it with image.firmware"));
        }
    }
}
