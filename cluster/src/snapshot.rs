//! Snapshots of etcd, as files: its database, and then the SHA-256 of that.

use std::fs::File;
use std::io::{Read, Seek};

use anyhow::{Result, ensure};
use billet_wire::Stream;
use sha2::{Digest, Sha256};

use crate::protocol::MAX_SNAPSHOT;

pub const PIECE: usize = 256 << 10;

/// Leaves the file at its start.
pub fn verify(mut file: &File) -> Result<()> {
    let (size, mut hash, mut piece) = (file.metadata()?.len(), Sha256::new(), vec![0; PIECE]);
    ensure!(size <= MAX_SNAPSHOT, "it is larger than the limit of {} GiB", MAX_SNAPSHOT >> 30);
    ensure!(size > 512 && size % 512 == 32, "this is not a whole snapshot of etcd");
    file.rewind()?;
    let mut database = file.take(size - 32);
    while let length @ 1.. = database.read(&mut piece)? {
        hash.update(&piece[..length]);
    }
    file.read_exact(&mut piece[..32])?;
    ensure!(hash.finalize()[..] == piece[..32], "the snapshot is damaged: it does not match its checksum");
    Ok(file.rewind()?)
}

/// If the file cannot be read to its end, the checksum tells the other side.
pub fn stream(mut file: File) -> Stream {
    let (pieces, receiver) = tokio::sync::mpsc::channel(2);
    std::thread::spawn(move || {
        let mut piece = vec![0; PIECE];
        while let Ok(length @ 1..) = file.read(&mut piece)
            && pieces.blocking_send(piece[..length].to_vec()).is_ok()
        {}
    });
    Stream::Pieces(receiver)
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    #[test]
    fn only_a_whole_snapshot_passes() {
        let database = vec![7; PIECE + 4096];
        let whole = [&database[..], &Sha256::digest(&database)].concat();
        let altered = [&[8], &whole[1..]].concat();
        for (bytes, is_good) in
            [(&whole[..], true), (&altered, false), (&whole[512..], false), (&database, false), (&[], false)]
        {
            let mut file = tempfile::tempfile().unwrap();
            file.write_all(bytes).unwrap();
            assert_eq!(verify(&file).is_ok(), is_good);
        }
    }
}
