//! `billet netboot` by itself: what it serves, and what it refuses.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{IpAddr, TcpStream, UdpSocket};
use std::path::Path;
use std::time::Duration;

use anyhow::{Result, ensure};
use billet_qemu::network::{self, IPV4, IPV6, Neighbour};
use billet_qemu::{Lab, output, system_command, wait_for};
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::sys::resource::{Resource, getrlimit, setrlimit};

use super::billet;
use crate::support::media::{build, says, serve};
use crate::support::{Kit, refused};

fn client() -> ureq::Agent {
    let config = ureq::Agent::config_builder().proxy(None).http_status_as_error(false);
    config.timeout_global(Some(Duration::from_secs(120))).build().into()
}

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
    start(&["--no-dhcp"], "billet.toml sets install.wipe")?;
    fs::write(&site, "version = 1\ninstal.mode = 'ram'")?;
    start(&[], "billet.toml:2: instal: unknown key")?;

    fs::remove_file(&site)?;
    fs::create_dir(folder.join("hosts"))?;
    fs::write(&own, "version = 1")?;
    fs::write(folder.join("kubeconfig"), "private")?;
    let server = serve(kit, lab, &folder, &[])?;
    let client = client();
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
    says(&server, "52540000001A.toml:2: node.name")?;
    fs::write(&site, "version = 1\ninstall.wipe = true")?;
    assert_eq!(get("billet.toml", "")?.0, 503);
    drop(server);

    fs::remove_file(&site)?;
    fs::remove_file(&own)?;
    keeps_serving(kit, lab, &folder)?;
    guards_against_wipe(kit, lab, &folder)
}

/// The address from which a TFTP request is answered.
fn tftp_source(own: IpAddr, server: IpAddr) -> Result<IpAddr> {
    let socket = UdpSocket::bind((own, 0))?;
    socket.set_read_timeout(Some(Duration::from_secs(60)))?;
    socket.send_to(b"\0\x01boot.ipxe\0octet\0", (server, 69))?;
    let mut packet = [0; 516];
    let (_, from) = socket.recv_from(&mut packet)?;
    ensure!(packet.starts_with(b"\0\x03\0\x01#!ipxe"), "this is not the first block: {packet:?}");
    socket.send_to(b"\0\x04\0\x01", from)?;
    Ok(from.ip())
}

/// With its output unread, with idle connections, and on further addresses (PXE-5).
fn keeps_serving(kit: &Kit, lab: &Lab, folder: &Path) -> Result<()> {
    network::ip("address add 192.0.2.9/24 dev lab0")?;
    network::ip("address add 2001:db8:0:1::9/64 dev lab0 nodad")?;
    output(system_command("mkfifo", "coreutils")?.arg(lab.path("output")))?;
    let pipe = File::options().read(true).write(true).open(lab.path("output"))?;
    fcntl(&pipe, FcntlArg::F_SETPIPE_SZ(4096))?;
    let mut shell = system_command("sh", "dash")?;
    shell.args(["-c", r#"exec "$0" netboot "$1" --allow "$2" > "$3""#]).args([&kit.billet, folder]);
    shell.arg(lab.write("allowed", "52:54:00:00:00:01 52:54:00:00:00:02\r\n52:54:00:00:00:03,52:54:00:00:00:04\r\n")?);
    shell.arg(lab.path("output"));
    let server = lab.spawn("unread", shell)?;
    fcntl(&pipe, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
    let mut said = Vec::new();
    let mut read_until = |text: &str| {
        wait_for(text, 120, || {
            // This ends with an error once the pipe is empty.
            let _ = (&pipe).read_to_end(&mut said);
            server.check().map(|()| String::from_utf8_lossy(&said).contains(text).then_some(()))
        })
    };
    read_until("to 4 allowed")?;
    refused(billet(kit, &["netboot", "--no-dhcp", "--http-port=8481"]).arg(folder), "cannot listen on port 69")?;

    let client = client();
    for number in 0..5000_u16 {
        let mut response = client.get(format!("http://{IPV4}:8480/52540000{number:04x}/boot.ipxe")).call()?;
        ensure!(response.body_mut().read_to_string()?.starts_with("#!ipxe"), "request {number} failed");
    }
    fcntl(&pipe, FcntlArg::F_SETPIPE_SZ(1 << 20))?;
    read_until("was not read, and lacks")?;

    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, most.min(1 << 16), most)?;
    let idle = (0..1100).map(|_| TcpStream::connect((IPV4, 8480))).collect::<Result<Vec<_>, _>>()?;
    // The oldest is still open afterwards, so nobody has had to wait for its place.
    for mut stream in [&TcpStream::connect((IPV6, 8480))?, &TcpStream::connect((IPV4, 8480))?, &idle[0]] {
        stream.set_read_timeout(Some(Duration::from_secs(60)))?;
        stream.write_all(b"GET /boot.ipxe HTTP/1.1\r\nHost: a\r\n\r\n")?;
        let mut line = String::new();
        BufReader::new(stream).read_line(&mut line)?;
        assert_eq!(line, "HTTP/1.1 200 OK\r\n");
    }

    for (own, asked) in [(IPV4.into(), "192.0.2.9"), (IPV4.into(), "192.0.2.1"), (IPV6.into(), "2001:db8:0:1::9")] {
        assert_eq!(tftp_source(own, asked.parse()?)?.to_string(), asked);
    }
    network::ip("address del 192.0.2.9/24 dev lab0")?;
    network::ip("address add 192.0.2.10/24 dev lab0")?;
    let late: IpAddr = "192.0.2.10".parse()?;
    wait_for("an answer from the new address", 60, || Ok((tftp_source(IPV4.into(), late)? == late).then_some(())))?;
    server.check()
}

/// The guard goes by the files that are served, whatever a manifest beside them says.
fn guards_against_wipe(kit: &Kit, lab: &Lab, folder: &Path) -> Result<()> {
    let start = |folder: &Path, cause: &str| refused(billet(kit, &["netboot"]).arg(folder), cause);
    let copy = lab.path("copy");
    output(system_command("cp", "coreutils")?.arg("-r").args([folder, &copy]))?;
    let server = serve(kit, lab, folder, &[])?;
    let status = |name: &str| -> Result<u16> {
        Ok(client().head(format!("http://{}:8480/{name}", Neighbour::IPV4)).call()?.status().as_u16())
    };
    assert_eq!([status("billet.efi")?, status("initrd.img")?], [200, 200]);
    build(kit, lab, "netboot", Some("version = 1\n[install]\nwipe = true"))?;
    assert_eq!([status("billet.efi")?, status("initrd.img")?], [503, 503]);
    says(&server, "billet.efi sets install.wipe")?;
    drop(server);

    // A later build of another format leaves the folder as it is, under a manifest that does not wipe.
    output(kit.build_command(&lab.path("netboot")).args(["--format", "disk"]))?;
    start(folder, "billet.efi sets install.wipe")?;
    let script = fs::read_to_string(folder.join("boot.ipxe"))?.replace(" quiet", " billet.install.wipe=true");
    let (uki, initramfs) = (fs::read(folder.join("billet.efi"))?, fs::read(folder.join("initrd.img"))?);
    for (name, bytes, cause) in [
        ("billet.efi", &uki[..], "billet.efi sets install.wipe"),
        ("billet.efi", &uki[..uki.len() / 2], "cannot tell whether billet.efi sets install.wipe (it is cut short)"),
        ("initrd.img", &initramfs, "initrd.img sets install.wipe"),
        ("boot.ipxe", script.as_bytes(), "boot.ipxe sets install.wipe"),
        ("initrd.img", &initramfs[..initramfs.len() - 9], "cannot tell whether initrd.img sets install.wipe"),
    ] {
        let harmless = fs::read(copy.join(name))?;
        fs::write(copy.join(name), bytes)?;
        start(&copy, cause)?;
        fs::write(copy.join(name), harmless)?;
    }
    let mut allowed = billet(kit, &["netboot", "--allow-all"]);
    allowed.arg(folder);
    let server = lab.spawn("allowed", allowed)?;
    says(&server, "Serving ")?;
    assert_eq!(client().head(format!("http://{IPV4}:8480/billet.efi")).call()?.status(), 200);
    Ok(())
}
