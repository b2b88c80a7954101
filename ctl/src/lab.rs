//! `billet lab`

use std::ffi::OsString;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use billet_api::text;
use billet_files::note;
use billet_lab::control::{self, MachineState, Power, Request, Status};
use billet_lab::{MAX_MACHINES, Settings, folder};

use crate::{io, show};

const RELEASES: &str = "releases";
const POLL: Duration = Duration::from_millis(300);
/// Longer than a host gives its pods by default.
const OFF_DEADLINE: Duration = Duration::from_secs(420);

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Start it, and return once its Nodes are Ready
    Up(Up),
    /// End it, and delete its disks
    Down,
    /// List its machines, and say how to reach it
    Status {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Print the lines that point a shell at it, for `eval "$(billet lab env)"`
    Env,
    /// Boot one more machine, and leave it for you to approve
    Add,
    /// Print what a machine has sent to its serial port
    Console {
        /// As `billet lab status` has it
        machine: String,
        /// Keep printing what is added
        #[arg(short, long)]
        follow: bool,
    },
    /// Switch a machine on or off
    Power {
        /// As `billet lab status` has it
        machine: String,
        /// `on`; `off`, by its button; `cut`, by its plug; or `reset`
        #[arg(value_parser = ["on", "off", "cut", "reset"], hide_possible_values = true)]
        action: String,
    },
    /// Plug a machine's network cable in, or pull it
    Cable {
        /// As `billet lab status` has it
        machine: String,
        /// `in` or `out`
        #[arg(value_parser = ["in", "out"], hide_possible_values = true)]
        state: String,
    },
    /// Run a program on the lab's network, as `billet cluster` must be
    Exec {
        /// The program and its arguments
        #[arg(required = true, trailing_var_arg = true, allow_hyphen_values = true)]
        command: Vec<OsString>,
    },
    /// Be the process that keeps it
    #[command(hide = true)]
    Keep {
        /// As JSON
        settings: String,
    },
}

#[derive(clap::Args)]
struct Up {
    /// Your site config. What names a cluster or a server in it is replaced by the lab's
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Boot this disk image, or that of this folder, with the config on its ESP [default: build one]
    #[arg(long, value_name = "PATH")]
    image: Option<PathBuf>,
    /// How many workers [default: 1, or none with --control-plane]
    #[arg(long, value_name = "COUNT", value_parser = clap::value_parser!(u8).range(..=i64::from(MAX_MACHINES) - 7))]
    workers: Option<u8>,
    /// Run Billet's own control plane, on so many VMs [default: processes beside the VMs]
    #[arg(long, value_name = "COUNT", value_parser = clap::value_parser!(u8).range(1..=7))]
    control_plane: Option<u8>,
    /// Give each machine a TPM and Secure Boot, and sign the image, so that the disks are encrypted
    #[arg(long)]
    tpm: bool,
    /// Each machine's memory [default: 1024, or 1536 in a control plane]
    #[arg(long, value_name = "MIB", value_parser = clap::value_parser!(u32).range(256..))]
    memory: Option<u32>,
    /// Use only what the cache holds, and give the hosts no way to outside registries
    #[arg(long)]
    offline: bool,
    /// Print `kubeconfig`, `hosts` and more as JSON
    #[arg(long)]
    json: bool,
}

pub fn run(Args { command }: Args) -> Result<()> {
    let folder = folder::current()?;
    let ask = |request: Request| control::ask(&folder, &request);
    match command {
        Command::Up(args) => up(&folder, args)?,
        Command::Keep { settings } => {
            let tell = |line: &str| Ok(writeln!(std::io::stdout(), "{line}")?);
            billet_lab::keep(&serde_json::from_str(&settings)?, &tell, |status| {
                tell(&serde_json::to_string(status)?).map(|()| true)
            })?;
        }
        Command::Down => {
            let was_up = folder::end(&folder)?;
            // Only if the lab has made it, and nothing was put in.
            let _ = was_up && std::fs::remove_dir(RELEASES).is_ok();
            say!("{}", if was_up { "The lab is down" } else { "No lab was up in this folder" });
        }
        Command::Status { json } => show_status(&ask(Request::Status)?, json),
        Command::Env => {
            let status = ask(Request::Status)?;
            let quoted = |path: &Path| format!("'{}'", path.to_string_lossy().replace('\'', "'\\''"));
            say!("export KUBECONFIG={} BILLET_RELEASE_KEY={}", quoted(&status.kubeconfig), quoted(&status.release_key));
            say!("export PATH={}:\"$PATH\"", quoted(status.kubectl.parent().context("kubectl has no folder")?));
            say!("unset BILLET_CLUSTER BILLET_SERVER");
        }
        Command::Add => {
            note!("Booting another machine");
            let name = ask(Request::Add)?.hosts.pop().unwrap_or_default();
            say!("{name} awaits review; `billet lab console {name}` shows its fingerprint");
        }
        Command::Console { machine, follow } => console(&find(ask(Request::Status)?, &machine)?.console, follow)?,
        Command::Power { machine, action } => {
            let action = match &*action {
                "on" => Power::On,
                "off" => Power::Off,
                "cut" => Power::Cut,
                _ => Power::Reset,
            };
            let (mut state, begun) = (find(ask(Request::Power(machine.clone(), action))?, &machine)?, Instant::now());
            while action == Power::Off && state.on {
                ensure!(begun.elapsed() < OFF_DEADLINE, "{machine} is still on; `cut` pulls its plug");
                std::thread::sleep(POLL);
                state = find(ask(Request::Status)?, &machine)?;
            }
            say!("{machine} is {}", if state.on { "booting" } else { "off" });
        }
        Command::Cable { machine, state } => {
            ask(Request::Cable(machine.clone(), state == "in"))?;
            say!("The cable of {machine} is {state}");
        }
        Command::Exec { command } => {
            let status = ask(Request::Status)?;
            folder::enter(&status).context("cannot enter the lab")?;
            let mut program = std::process::Command::new(&command[0]);
            program
                .args(&command[1..])
                .env("KUBECONFIG", status.inner_kubeconfig)
                .env("NO_PROXY", "*")
                .env_remove("BILLET_SERVER");
            program.env_remove("BILLET_CLUSTER").envs(
                Some(folder.join("cluster.toml")).filter(|file| file.exists()).map(|file| ("BILLET_CLUSTER", file)),
            );
            return Err(program.exec()).with_context(|| format!("cannot run {}", command[0].display()));
        }
    }
    Ok(())
}

fn up(folder: &Path, args: Up) -> Result<()> {
    let find = |path: PathBuf| path.canonicalize().with_context(|| path.display().to_string());
    let settings = Settings {
        billet: std::env::current_exe()?,
        folder: folder.into(),
        releases: folder.with_file_name(RELEASES),
        config: args.config.map(find).transpose()?,
        image: args.image.map(find).transpose()?,
        workers: args.workers.unwrap_or(args.control_plane.is_none().into()),
        control_planes: args.control_plane.unwrap_or(0),
        has_tpm: args.tpm,
        memory_mib: args.memory,
        is_offline: args.offline,
    };
    settings.config.as_deref().map(crate::config::load).transpose()?;
    billet_lab::check(&settings)?;
    let lock = folder::claim(folder)?;
    billet_lab::fetch(&settings)?;
    let mut keeper = std::process::Command::new(&settings.billet);
    keeper.args(["lab", "keep", &serde_json::to_string(&settings)?]);
    show_status(&folder::start(keeper, lock, |line| note!("{}", text::plain(line)))?, args.json);
    Ok(())
}

fn find(status: Status, name: &str) -> Result<MachineState> {
    let names = text::list(&status.hosts);
    status
        .machines
        .into_iter()
        .find(|one| one.name == name)
        .with_context(|| format!("the lab has no machine {name:?}, only: {names}"))
}

fn show_status(status: &Status, json: bool) {
    if json {
        return io::json(status);
    }
    let row = |one: &MachineState| {
        [
            &*one.name,
            if one.on { "on" } else { "off" },
            if one.plugged_in { "in" } else { "out" },
            &one.address.to_string(),
        ]
        .map(String::from)
        .to_vec()
    };
    let head = ["MACHINE", "POWER", "CABLE", "ADDRESS"].map(String::from).to_vec();
    show::table(&Vec::from_iter([head].into_iter().chain(status.machines.iter().map(row))));
    say!("\nFor `billet` and kubectl in this shell: eval \"$(billet lab env)\"");
    if let Some(url) = &status.page {
        say!("The fleet page is at {url}; sign in with `kubectl create token admin`");
    }
}

fn console(path: &Path, follow: bool) -> Result<()> {
    let (mut log, mut line) = (BufReader::new(std::fs::File::open(path)?), Vec::new());
    while !io::is_output_closed() {
        log.read_until(b'\n', &mut line)?;
        if line.pop_if(|last| *last == b'\n').is_some() {
            say!("{}", text::plain(&String::from_utf8_lossy(&std::mem::take(&mut line))));
        } else if follow && path.exists() {
            std::thread::sleep(POLL);
        } else {
            break;
        }
    }
    Ok(())
}
