//! What mount.nfs adds to a mount: the server's address, and a version that the server speaks.

use std::net::{IpAddr, ToSocketAddrs};

use anyhow::{Context, Result};

/// The options to try, in order.
pub fn attempts(source: &str, kind: &str, options: &str) -> Result<Vec<String>> {
    let (server, _) = source.split_once(":/").context("expected SERVER:/PATH")?;
    let addresses = (server.trim_matches(['[', ']']), 0).to_socket_addrs();
    let addresses = addresses.with_context(|| format!("cannot resolve {server}"))?;
    Ok(addresses.flat_map(|address| versions(address.ip(), kind, options)).collect())
}

fn versions(address: IpAddr, kind: &str, options: &str) -> Vec<String> {
    let is_version = |option: &&str| option.starts_with("vers=") || option.starts_with("nfsvers=");
    let (asked, rest): (Vec<&str>, Vec<&str>) =
        options.split(',').filter(|word| !word.is_empty()).partition(is_version);
    let versions = match asked.last().and_then(|option| option.split('=').nth(1)) {
        None if kind == "nfs" => vec!["4.2", "4.1", "4.0", "3"],
        None | Some("4") => vec!["4.2", "4.1", "4.0"],
        Some(version) => vec![version],
    };
    // Version 3 locks through rpc.statd, which a host does not have. Options that come later win.
    let first = |version: &str| format!("vers={version},addr={address}{}", if version == "3" { ",nolock" } else { "" });
    versions
        .into_iter()
        .map(|version| [&*first(version)].iter().chain(&rest).copied().collect::<Vec<&str>>().join(","))
        .collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_newest_version_is_tried_first_unless_one_is_asked_for() {
        let attempts = |source, kind, options| super::attempts(source, kind, options).unwrap();
        assert_eq!(attempts("192.0.2.1:/a", "nfs", "")[3], "vers=3,addr=192.0.2.1,nolock");
        assert_eq!(attempts("[2001:db8::1]:/a", "nfs", "hard,nfsvers=4.1"), ["vers=4.1,addr=2001:db8::1,hard"]);
        assert_eq!(attempts("192.0.2.1:/", "nfs4", "").len(), 3);
    }
}
