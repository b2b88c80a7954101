//! How other commands reach the process that keeps a lab: a line of JSON each way, on a socket in its folder.

use std::fs::File;
use std::io::{BufRead, BufReader, Write};
use std::net::Ipv4Addr;
use std::os::fd::AsRawFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use serde::{Deserialize, Serialize};

const DEADLINE: Duration = Duration::from_secs(960);

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Power {
    On,
    /// The button.
    Off,
    Cut,
    Reset,
}

#[derive(Serialize, Deserialize)]
pub enum Request {
    Status,
    /// A new machine, which is left for the user to approve.
    Add,
    Power(String, Power),
    Cable(String, bool),
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Status {
    pub kubeconfig: PathBuf,
    pub hosts: Vec<String>,
    pub machines: Vec<MachineState>,
    pub kubectl: PathBuf,
    /// The hosts' site config, and the key whose releases they take.
    pub config: PathBuf,
    pub release_key: PathBuf,
    pub page: Option<String>,
    pub accelerator: String,
    /// The folder of the lab's namespaces in /proc, and a kubeconfig that works in them.
    pub namespaces: PathBuf,
    pub inner_kubeconfig: PathBuf,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct MachineState {
    pub name: String,
    pub on: bool,
    pub plugged_in: bool,
    pub address: Ipv4Addr,
    pub console: PathBuf,
}

/// A socket's path must be short, and a folder's may not be.
fn at_socket<T>(folder: &Path, open: impl FnOnce(String) -> std::io::Result<T>) -> std::io::Result<T> {
    let folder = File::open(folder)?;
    open(format!("/proc/self/fd/{}/control", folder.as_raw_fd()))
}

/// The answer is the status after the request.
pub fn ask(folder: &Path, request: &Request) -> Result<Status> {
    let absent = "no lab is up in this folder, or it is still starting; see `billet lab up`";
    let mut stream = at_socket(folder, UnixStream::connect).ok().context(absent)?;
    stream.set_read_timeout(Some(DEADLINE))?;
    writeln!(stream, "{}", serde_json::to_string(request)?)?;
    let answer: Result<Status, String> =
        serde_json::from_reader(BufReader::new(stream)).context("the lab does not answer")?;
    answer.map_err(|cause| anyhow!(cause))
}

pub(crate) fn listen(folder: &Path) -> Result<UnixListener> {
    Ok(at_socket(folder, UnixListener::bind)?)
}

/// Takes one request after the other, for good.
pub(crate) fn serve(listener: &UnixListener, mut answer: impl FnMut(Request) -> Result<Status>) {
    let mut talk = |stream: UnixStream| {
        stream.set_read_timeout(Some(Duration::from_secs(5)))?;
        let request = serde_json::from_str(&BufReader::new(&stream).lines().next().context("there is no request")??)?;
        anyhow::Ok(serde_json::to_writer(&stream, &answer(request).map_err(|error| format!("{error:#}")))?)
    };
    listener.incoming().flatten().for_each(|stream| drop(talk(stream)));
}
