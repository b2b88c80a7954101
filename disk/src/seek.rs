//! Seeking in a part of a disk.

use std::io::{self, SeekFrom};

/// Where a seek ends in a stream that cannot grow.
pub(crate) fn seek_within(size: u64, position: u64, to: SeekFrom) -> io::Result<u64> {
    let target = match to {
        SeekFrom::Start(offset) => Some(offset),
        SeekFrom::End(offset) => size.checked_add_signed(offset),
        SeekFrom::Current(offset) => position.checked_add_signed(offset),
    };
    target.filter(|target| *target <= size).ok_or_else(|| io::Error::other("seek outside the partition"))
}
