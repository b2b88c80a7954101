//! Getting the image onto machines: `billet flash` beside dd, and `billet netboot` under a crowd.

use std::fs;
use std::io::Read;
use std::net::UdpSocket;
use std::path::Path;
use std::process::Command;
use std::sync::Barrier;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use billet_api::arch::Arch;
use billet_api::config::Mac;
use billet_api::net::netboot::{BOOT_SERVER_PORT, Files, IPXE_BIOS, v4};
use billet_api::release::Blob;
use billet_qemu::network::Neighbour;
use billet_qemu::vm::{Machine, Netboot};
use billet_qemu::{Lab, output, system_command};

use super::{Measure, capacity, measure, peak};
use crate::support::media::{self, build};
use crate::support::{Host, Kit, Site, pods};

const UKI: &str = Files::of(Arch::Amd64).uki;
const CLIENTS: u8 = 200;

pub fn run(kit: &Kit, lab: &Lab) -> Result<Vec<Measure>> {
    let mut measures = flash(kit, lab)?;
    let site = Site::start(kit, lab)?;
    let folder = media::folder(&site)?;
    let server = media::serve(kit, lab, &folder, &[])?;

    let start = Instant::now();
    let failures = crowd(&folder)?;
    measures.extend([
        measure("netboot_crowd_time", start.elapsed().as_secs_f64(), "s", None),
        measure("netboot_crowd_failures", failures as f64, "count", Some(0.0)),
        measure("netboot_server_peak", peak(&server)?, "MiB", Some(64.0)),
    ]);

    let host = Host::join(&site, &Machine { controller: &[], ..media::machine(lab, 1, Netboot::Http4)? })?;
    site.run(&pods::web("web"))?;
    measures.push(measure(
        "netboot_node_memory",
        capacity(&host.ready(&site)?)?,
        "MiB",
        Some(media::MEMORY_MIB.into()),
    ));
    Ok(measures)
}

/// The median of three runs each, in turns, onto a new file.
fn flash(kit: &Kit, lab: &Lab) -> Result<Vec<Measure>> {
    let (image, target) = (build(kit, lab, "disk", None)?, lab.path("flashed.img"));
    let time = |commands: &mut [&mut Command]| {
        let start = Instant::now();
        commands.iter_mut().try_for_each(|command| output(command).map(drop))?;
        let seconds = start.elapsed().as_secs_f64();
        fs::remove_file(&target)?;
        anyhow::Ok(seconds)
    };
    let (mut ours, mut theirs) = ([0.0; 3], [0.0; 3]);
    for round in 0..3 {
        ours[round] = time(&mut [Command::new(&kit.billet).arg("flash").args([&image, &target])])?;
        let files = [format!("if={}", image.display()), format!("of={}", target.display())];
        theirs[round] = time(&mut [
            system_command("dd", "coreutils")?.args(files).args(["bs=4M", "conv=fsync"]),
            system_command("cmp", "diffutils")?.args([&image, &target]),
        ])?;
    }
    let [ours, theirs] = [ours, theirs].map(|mut times| {
        times.sort_by(f64::total_cmp);
        times[1]
    });
    let baseline = measure("dd_and_cmp", theirs, "s", None);
    Ok(vec![measure("flash", ours, "s", Some(baseline.value)), baseline])
}

/// Returns how many clients failed. Each asks proxyDHCP, fetches iPXE by TFTP, and then the UKI and the root by HTTP.
fn crowd(folder: &Path) -> Result<usize> {
    let names = fs::read_dir(folder)?.flatten().map(|entry| entry.file_name().to_string_lossy().into_owned());
    let large = names.filter(|name| name == UKI || name.starts_with(Blob::ROOT[0]));
    let files = large.map(|name| Ok((fs::read(folder.join(&name))?, name))).collect::<Result<Vec<_>>>()?;
    let (ipxe, together) = (fs::read(folder.join(IPXE_BIOS))?, Barrier::new(CLIENTS.into()));
    let client = |number: u8| -> Result<()> {
        together.wait();
        let url = ask(number);
        let fetched = tftp(IPXE_BIOS);
        together.wait();
        ensure!(fetched? == ipxe, "TFTP gave other bytes");
        let url = url?;
        files.iter().try_for_each(|(bytes, name)| http(&format!("{url}{name}"), bytes))
    };
    Ok(std::thread::scope(|scope| {
        let clients: Vec<_> = (0..CLIENTS).map(|number| scope.spawn(move || client(number))).collect();
        let outcomes = clients.into_iter().map(|client| client.join().expect("a client does not panic"));
        outcomes.filter_map(Result::err).inspect(|error| eprintln!("a client failed: {error:#}")).count()
    }))
}

/// Sends as firmware does: again each second, for ten seconds.
fn exchange(socket: &UdpSocket, packet: &[u8], to: std::net::SocketAddr) -> Result<(Vec<u8>, std::net::SocketAddr)> {
    socket.set_read_timeout(Some(Duration::from_secs(1)))?;
    let mut answer = vec![0; 2048];
    let heard = (0..10).find_map(|_| socket.send_to(packet, to).and_then(|_| socket.recv_from(&mut answer)).ok());
    heard.map(|(length, from)| (answer[..length].into(), from)).context("no answer")
}

fn ask(number: u8) -> Result<String> {
    let question = v4::probe(Mac([2, 0, 0, 0, 1, number]), 1).context("no question")?;
    let (answer, _) = exchange(&UdpSocket::bind("0.0.0.0:0")?, &question, (Neighbour::IPV4, BOOT_SERVER_PORT).into())?;
    v4::probed(&answer, 1).context("the answer names no folder")
}

fn tftp(name: &str) -> Result<Vec<u8>> {
    let (socket, mut file) = (UdpSocket::bind("0.0.0.0:0")?, Vec::new());
    let (mut packet, mut to) = (format!("\0\x01{name}\0octet\0").into_bytes(), (Neighbour::IPV4, 69).into());
    loop {
        let (answer, from) = exchange(&socket, &packet, to)?;
        let [0, 3, high, low, data @ ..] = &answer[..] else { anyhow::bail!("TFTP refused") };
        (packet, to) = (vec![0, 4, *high, *low], from);
        if usize::from(u16::from_be_bytes([*high, *low])) == file.len() / 512 + 1 {
            file.extend(data);
            if data.len() < 512 {
                return Ok(socket.send_to(&packet, to).map(|_| file)?);
            }
        }
    }
}

fn http(url: &str, expected: &[u8]) -> Result<()> {
    let settings = ureq::Agent::config_builder().proxy(None).timeout_global(Some(Duration::from_secs(600)));
    let mut body = ureq::Agent::from(settings.build()).get(url).call()?.into_body().into_reader();
    let mut buffer = vec![0; 1 << 16];
    for chunk in expected.chunks(buffer.len()) {
        body.read_exact(&mut buffer[..chunk.len()])?;
        ensure!(buffer[..chunk.len()] == *chunk, "{url} gave other bytes");
    }
    Ok(())
}
