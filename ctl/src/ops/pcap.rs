//! `billet pcap`

use std::fs::File;
use std::io::{ErrorKind, IsTerminal, Write};
use std::net::IpAddr;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use billet_api::ops::HostCommand;
use billet_api::ops::probe::{Capture, Captured, MAX_SNAP};

use super::remote::Answer;
use super::{Target, with_host};
use crate::{ClusterArgs, io};

const LINUX_SLL2: u32 = 276;
/// What Wireshark and tcpdump take at most.
const MAX_PACKET: u32 = 262_144;

#[derive(clap::Args)]
#[command(after_help = "For Wireshark: billet pcap HOST -w - | wireshark -k -i -")]
pub struct Args {
    /// The new file (`-` for standard output)
    #[arg(short, long, value_name = "FILE")]
    write: PathBuf,
    /// Only on this link [default: all]
    #[arg(short = 'i', long, value_name = "NAME")]
    link: Option<String>,
    /// Only from or to this address
    #[arg(long, value_name = "IP")]
    address: Option<IpAddr>,
    /// Only from or to this port of TCP or UDP
    #[arg(long)]
    port: Option<u16>,
    /// Keep so many bytes of each packet
    #[arg(short, long, value_name = "BYTES", default_value_t = MAX_SNAP, value_parser = clap::value_parser!(u32).range(1..=i64::from(MAX_SNAP)))]
    snap: u32,
    /// Stop after so many packets
    #[arg(short, long, value_parser = clap::value_parser!(u64).range(1..))]
    count: Option<u64>,
    /// Stop after this long, such as 30s or 5m [default: at Ctrl-C]
    #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration)]
    duration: Option<Duration>,
    #[command(flatten)]
    target: Target,
}

fn words(numbers: &[u32]) -> Vec<u8> {
    numbers.iter().flat_map(|number| number.to_le_bytes()).collect()
}

/// It may hold what others must not read.
fn create(path: &Path) -> Result<Box<dyn Write>> {
    if path == Path::new("-") {
        return Ok(Box::new(std::io::stdout()));
    }
    let file = File::options().write(true).create_new(true).mode(0o600).open(path);
    Ok(Box::new(file.with_context(|| format!("cannot create {}", path.display()))?))
}

struct Writer {
    out: Box<dyn Write>,
    packets: u64,
    most: u64,
}

impl Writer {
    /// Each packet is written whole, so that the file can be read wherever this is stopped.
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<()> {
        self.out.write_all(bytes).and_then(|()| self.out.flush())
    }

    /// Returns why the answer broke off, if it did before the last packet.
    async fn take(&mut self, mut answer: Answer) -> Result<Option<anyhow::Error>> {
        while self.packets < self.most {
            let line = match answer.line().await.and_then(|line| line.context("the host has ended the capture")) {
                Ok(line) => line,
                Err(error) => return Ok(Some(error)),
            };
            match serde_json::from_slice(&line).context("the host's answer cannot be read")? {
                Captured::Dropped(0) => {}
                Captured::Dropped(count) => {
                    io::remark("warning", &format!("{count} packets came too fast, and were not looked at"))
                }
                Captured::Packet { microseconds, length, bytes } => {
                    let kept = u32::try_from(bytes.0.len())
                        .ok()
                        .filter(|kept| *kept <= MAX_PACKET)
                        .context("a packet is too long")?;
                    let head = [
                        u32::try_from(microseconds / 1_000_000)?,
                        u32::try_from(microseconds % 1_000_000)?,
                        kept,
                        length.max(kept),
                    ];
                    self.write(&[words(&head), bytes.0].concat())?;
                    self.packets += 1;
                }
            }
        }
        Ok(None)
    }
}

pub fn run(cluster: &ClusterArgs, args: Args) -> Result<()> {
    let is_piped = args.write == Path::new("-");
    ensure!(!(is_piped && std::io::stdout().is_terminal()), "packets are not for a terminal; give a file, or a pipe");
    ensure!(
        is_piped || args.write.symlink_metadata().is_err(),
        "cannot create {}: it is there already",
        args.write.display()
    );
    let command =
        HostCommand::Capture(Capture { link: args.link, address: args.address, port: args.port, snap: args.snap });
    with_host(cluster, args.target, async |remote| {
        let mut answer = remote.open(&command).await?;
        let mut writer = Writer { out: create(&args.write)?, packets: 0, most: args.count.unwrap_or(u64::MAX) };
        io::remark("note", &format!("capturing on {}", remote.host));
        let capture = async {
            writer.write(&words(&[0xa1b2_c3d4, 4 << 16 | 2, 0, 0, MAX_PACKET, LINUX_SLL2]))?;
            // The server keeps no connection for good.
            while let Some(error) = writer.take(answer).await? {
                io::remark("note", &format!("{error:#}; capturing again, and packets may be missing"));
                tokio::time::sleep(Duration::from_secs(1)).await;
                answer = remote.open(&command).await?;
            }
            anyhow::Ok(())
        };
        let outcome = tokio::time::timeout(args.duration.unwrap_or(Duration::MAX), capture).await.unwrap_or(Ok(()));
        io::remark("note", &format!("{} packets", writer.packets));
        match outcome {
            Err(error)
                if error
                    .downcast_ref::<std::io::Error>()
                    .is_some_and(|error| error.kind() == ErrorKind::BrokenPipe) =>
            {
                Ok(())
            }
            outcome => outcome,
        }
    })
}
