//! `volumes.json`

use std::collections::BTreeMap;

use billet_api::disk::volumes::Known;
use serde::{Deserialize, Serialize};

use crate::model::state::Stored;

/// Every volume that the host has opened on a disk, declared or not. A missing file orders nothing.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Note {
    pub volumes: BTreeMap<String, Known>,
}

impl Stored for Note {
    const FILE: &str = "volumes.json";
}

#[cfg(test)]
mod tests {
    use billet_api::config::Source;

    use super::*;
    use crate::model::state::State;

    #[test]
    fn a_note_of_version_1_opens_whole_and_knows_its_selectors() {
        let state = State::at(concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/fixtures/v2/declared").as_ref());
        let known = &state.load::<Note>().unwrap().unwrap().volumes["mirror"];
        let text = "version = 1\n[volumes.mirror]\nraid = 1\ndisks = [{ serial = 'LEFT' }, { min_size = '1GB', model = 'B*' }]";
        let source = Source::parse("", text.as_bytes()).unwrap();
        let stale = source.config().volumes["mirror"].disks.iter().map(|disk| known.member(disk).unwrap().stale);
        assert_eq!((stale.collect::<Vec<bool>>(), known.encrypted), (vec![false, true], true));
        assert_eq!((&*known.members[0].id, known.claim.as_deref()), ("02020202020242028202020202020202", Some("m-1")));
    }
}
