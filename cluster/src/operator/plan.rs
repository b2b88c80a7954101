//! What `billet cluster init`, `restore` and `rotate` do only after a person, or a script's flag, has agreed to it.

use std::fmt;
use std::net::IpAddr;

use billet_api::name::HostName;

use crate::file::Listed;
use crate::membership;
use crate::protocol::{Member, MemberStatus};

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Change {
    /// Begin an empty etcd, with secrets that may have had a cluster before.
    Found,
    /// Go back to the snapshot in this file. The text says how recent the known revocations are.
    Restore(String, String),
    /// Take this member, with this id, out of etcd.
    Remove(u64, String),
    Dismiss(HostName, IpAddr),
    /// Give the secrets to a machine that was revoked.
    Readmit(HostName),
    /// Have a host of the first release set data aside, which deletes what it set aside before.
    ReplaceSaved(HostName),
    Rotate,
}

impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Found => write!(
                f,
                "begin an EMPTY cluster. No listed host has etcd's data, but these secrets may have had a cluster \
                 before; if so, list a host that has its data, or run `billet cluster restore`"
            ),
            Self::Restore(file, known) => write!(f, "undo every change since the snapshot {file}; {known}"),
            Self::Remove(_, member) => write!(f, "remove {member} from etcd, since the cluster file does not list it"),
            Self::Dismiss(name, address) => write!(
                f,
                "have {name} at {address} delete its etcd data and the cluster's secrets, since the cluster file \
                 does not list it"
            ),
            Self::Readmit(name) => write!(f, "approve {name}, which was revoked, and give it the cluster's secrets"),
            Self::Rotate => write!(
                f,
                "replace its authorities and keys, which restarts the servers of each host four times, and ends every \
                 kubeconfig and every ServiceAccount token that is kept outside the cluster"
            ),
            Self::ReplaceSaved(name) => {
                write!(f, "delete any etcd data that {name} set aside earlier; a host with this release would keep it")
            }
        }
    }
}

/// For a host whose etcd data is about to be set aside.
pub fn setting_aside((host, status): &(&Listed, MemberStatus)) -> Option<Change> {
    (status.has_bootstrap && status.revision == 0).then(|| Change::ReplaceSaved(host.name.clone()))
}

/// What it takes to get from these `members` to the listed hosts.
pub fn of_members(hosts: &[(&Listed, MemberStatus)], members: &[Member]) -> Vec<Change> {
    let mut changes = Vec::new();
    for member in membership::unlisted(hosts, members) {
        let url = member.urls.concat();
        let label = if member.name.is_empty() { url } else { format!("{} at {url}", member.name) };
        changes.push(Change::Remove(member.id, label));
    }
    let former = hosts.iter().filter(|host| !members.iter().any(|member| membership::is_of(member, host)));
    changes.extend(former.filter_map(setting_aside));
    changes
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::{REVISION, peer_url};

    #[test]
    fn only_a_listed_hosts_own_empty_place_is_removed_unasked() {
        let listed = |n: u8| Listed { name: format!("h{n}").parse().unwrap(), address: [192, 0, 2, n].into() };
        let member = |id: u64, name: &str, n: u8| Member {
            id,
            name: name.into(),
            urls: vec![peer_url(listed(n).address)],
            is_learner: false,
        };
        let (one, two) = (listed(1), listed(2));
        let running =
            MemberStatus { has_bootstrap: true, etcd: Some((7, 1)), revision: REVISION, ..MemberStatus::default() };
        let plan = |second: MemberStatus, others: &[Member]| {
            of_members(&[(&one, running.clone()), (&two, second)], &[&[member(1, "h1", 1)], others].concat())
        };
        assert_eq!(plan(MemberStatus::default(), &[]), []);
        assert_eq!(plan(MemberStatus::default(), &[member(2, "h2", 2)]), []);
        // The name has gone to another machine since the file was written.
        let moved = Change::Remove(2, "h2 at https://192.0.2.9:2380".into());
        assert_eq!(plan(MemberStatus::default(), &[member(2, "h2", 9)]), [moved]);
        assert_eq!(plan(MemberStatus::default(), &[member(3, "h3", 3), member(4, "", 4)]).len(), 2);
        let former = MemberStatus { has_bootstrap: true, ..MemberStatus::default() };
        assert_eq!(plan(former.clone(), &[]), [Change::ReplaceSaved(two.name.clone())]);
        assert_eq!(plan(MemberStatus { revision: REVISION, ..former }, &[]), []);
    }
}
