//! `billet netboot` by itself: what it serves, and what it refuses.

use std::fs;

use anyhow::Result;
use billet_qemu::Lab;
use billet_qemu::network::{self, Neighbour};

use super::netboot::serve;
use super::{billet, build};
use crate::support::{Kit, refused};

pub fn files(kit: &Kit, lab: &Lab) -> Result<()> {
    network::create_bridge()?;
    let folder = build(kit, lab, "netboot", None)?;
    let (site, own) = (folder.join("billet.toml"), folder.join("hosts/52540000001A.toml"));
    let start =
        |arguments: &[&str], cause: &str| refused(billet(kit, &["netboot"]).arg(&folder).args(arguments), cause);
    refused(billet(kit, &["netboot"]).arg(lab.path("netboot/netboot/none")), "No such file")?;
    start(&["--interface", "eth9"], "eth9 is not up with an address; these are: lab0")?;
    start(&["--allow", &lab.write("allowed", "\n52:54:00:00:00\n")?], "allowed:2: \"52:54:00:00:00\" is not a MAC")?;
    start(&["--allow", &lab.write("allowed", "# nobody yet\n")?], "it has no MAC address")?;
    fs::write(&site, "version = 1\ninstall.wipe = true")?;
    start(&[], "any machine that netboots here could lose a disk")?;
    fs::write(&site, "version = 1\ninstal.mode = 'ram'")?;
    start(&[], "billet.toml:2: instal: unknown key")?;

    fs::remove_file(&site)?;
    fs::create_dir(folder.join("hosts"))?;
    fs::write(&own, "version = 1")?;
    fs::write(folder.join("kubeconfig"), "private")?;
    let server = serve(kit, lab, &folder, &[])?;
    let client = ureq::Agent::from(ureq::Agent::config_builder().proxy(None).http_status_as_error(false).build());
    let get = |path: &str, range: &str| -> Result<(u16, String)> {
        let request = client.get(format!("http://[{}]:8480/{path}", Neighbour::IPV6));
        let mut response = if range.is_empty() { request } else { request.header("Range", range) }.call()?;
        Ok((response.status().as_u16(), response.body_mut().read_to_string()?))
    };
    let mine = "hosts/52-54-00-00-00-1a.toml";
    for (range, status, body) in
        [("", 200, "version = 1"), ("bytes=8-", 206, "= 1"), ("bytes=-1", 206, "1"), ("x", 200, "version = 1")]
    {
        assert_eq!(get(mine, range)?, (status, body.into()), "{range}");
    }
    assert_eq!(get(mine, "bytes=11-")?.0, 416);
    for path in
        ["", "billet.toml", "kubeconfig", "hosts/../kubeconfig", "../manifest.json", "hosts/52-54-00-00-00-1b.toml"]
    {
        assert_eq!(get(path, "")?.0, 404, "{path}");
    }

    // A host waits while its config is broken, and does not take that for having none.
    fs::write(&own, "version = 1\nnode.name = '\u{e9}'")?;
    assert_eq!(get(mine, "")?.0, 503);
    assert!(server.log().contains("52540000001A.toml:2: node.name"));
    fs::write(&site, "version = 1\ninstall.wipe = true")?;
    assert_eq!(get("billet.toml", "")?.0, 503);
    Ok(())
}
