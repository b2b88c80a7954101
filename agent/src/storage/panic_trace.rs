//! What the kernel left in the firmware's memory when it panicked. That memory is small, so it is moved to DATA.

use std::fs;

use billet_sys::modules::Index;
use billet_sys::{files, logs};

const PSTORE: &str = "/sys/fs/pstore";

/// Makes it the log `panic` of the boot before, and returns the cause, if there is any.
pub fn collect() -> Option<String> {
    if files::is_mount_point(files::EFI_VARIABLES) {
        let _ = Index::open().and_then(|modules| modules.load("efi-pstore"));
    }
    if !files::is_mount_point(PSTORE) {
        files::mount("pstore", PSTORE, "pstore", files::HARDENED, "").ok()?;
    }
    let paths: Vec<String> = files::names(PSTORE)
        .iter()
        .filter(|name| name.starts_with("dmesg-"))
        .map(|name| format!("{PSTORE}/{name}"))
        .collect();
    let trace = Some(join(paths.iter().map(files::attribute).collect())).filter(|trace| !trace.is_empty())?;
    files::write(format!("{}/panic.log", logs::PREVIOUS), &trace, files::PUBLIC).ok()?;
    paths.iter().for_each(|path| drop(fs::remove_file(path)));
    let cause = trace.lines().rev().find_map(|line| Some(line.split_once("Kernel panic - not syncing: ")?.1));
    let what = cause.map_or("the kernel had an oops".into(), |cause| format!("the kernel panicked: {cause}"));
    Some(format!("{}; see `billet logs HOST panic --previous`", billet_api::text::brief(&what, 200)))
}

/// Each record begins with a line such as `Panic#1 Part3`. The first part has the last lines of the log.
fn join(mut records: Vec<String>) -> String {
    let place = |record: &String| {
        let (event, part) = record.lines().next()?.split_once('#')?.1.split_once(" Part")?;
        Some((event.parse::<u32>().ok()?, std::cmp::Reverse(part.parse::<u32>().ok()?)))
    };
    records.sort_by_key(place);
    records.iter().flat_map(|record| record.lines().skip(1)).map(|line| format!("{line}\n")).collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_parts_are_put_in_the_order_of_the_log() {
        let records = ["Panic#2 Part1\nd", "Oops#1 Part2\nb", "Oops#1 Part10\na", "Oops#1 Part1\nc"];
        assert_eq!(super::join(records.map(String::from).into()), "a\nb\nc\nd\n");
    }
}
