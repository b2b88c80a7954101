//! Copies the kernel's log to a file, and names each firmware file that a driver asks for in vain.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read};
use std::path::Path;

use billet_sys::{logs, paths};

use crate::model::status;

pub fn follow() -> io::Result<()> {
    let (mut log, mut record) = (File::open("/dev/kmsg")?, vec![0; 8192]);
    // The kernel gives each reader all that it still has.
    let path = Path::new(paths::LOGS).join("kernel.log");
    let _ = (fs::remove_file(&path), fs::remove_file(path.with_extension("log.1")));
    loop {
        let length = match log.read(&mut record) {
            // Records were overwritten before they were read.
            Err(error) if error.kind() == ErrorKind::BrokenPipe => continue,
            result => result?,
        };
        let record = String::from_utf8_lossy(record.get(..length).unwrap_or_default());
        let Some((head, text)) = record.lines().next().and_then(|line| line.split_once(';')) else { continue };
        let time: u64 = head.split(',').nth(2).and_then(|microseconds| microseconds.parse().ok()).unwrap_or(0);
        let _ = logs::append(&path, format!("[{:5}.{:06}] {text}\n", time / 1_000_000, time % 1_000_000).as_bytes());
        if let Some((device, rest)) = text.split_once(": Direct firmware load for ") {
            let file = rest.split(' ').next().unwrap_or_default();
            status::problem(device, format!("the firmware {file} is missing; add it with image.firmware"));
        }
    }
}
