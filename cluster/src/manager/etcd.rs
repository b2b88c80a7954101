//! The host's etcd: its folder on DATA, etcdctl and etcdutl.

use std::fs::{self, File};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use billet_api::config::Endpoint;
use billet_api::enrol::control_plane::{ETCD_FOLDER, endpoint};
use billet_api::name::HostName;
use billet_api::version::Version;
use nix::sys::statvfs::statvfs;
use nix::sys::sysinfo::sysinfo;
use serde_json::Value;

use super::perform;
use crate::files;
use crate::pki::CERTIFICATES;
use crate::protocol::{ControlPlaneConfig, EtcdBootstrap, Member, peer_url};
use crate::upkeep;

pub const PORT: u16 = 2379;
const SHORT: Duration = Duration::from_secs(40);
const LONG: Duration = Duration::from_secs(1800);
// Each of these folders has a bootstrap file and data. One is renamed whole, so the two never part.
const CURRENT: &str = "current";
const RESTORED: &str = "restored";
const ASIDE: &str = "set-aside";
const BOOTSTRAP: &str = "seat.json";
const DATA: &str = "data";
/// Beside the bootstrap file of a restored store, until the revocations have been applied to it.
const HOLD: &str = "hold";

pub fn path(name: &str) -> PathBuf {
    Path::new(ETCD_FOLDER).join(name)
}

pub fn data_folder() -> PathBuf {
    path(CURRENT).join(DATA)
}

/// Of the database, in bytes.
pub fn size() -> u64 {
    data_folder().join("member/snap/db").metadata().map_or(0, |file| file.len())
}

pub async fn version() -> Result<Version> {
    let said = String::from_utf8(perform("etcdutl", &["version"], SHORT).await?)?;
    said.split_whitespace().find_map(|word| word.parse().ok()).context("etcdutl names no version")
}

pub fn quota() -> Result<u64> {
    let disk = statvfs(ETCD_FOLDER).context(ETCD_FOLDER)?;
    Ok(upkeep::quota(sysinfo()?.ram_total(), disk.blocks() * disk.fragment_size(), size()))
}

pub fn bootstrap() -> Result<Option<EtcdBootstrap>> {
    files::load(path(CURRENT).join(BOOTSTRAP))
}

/// An etcd that has started keeps its bootstrap file.
pub fn take(new: &EtcdBootstrap) -> Result<()> {
    if bootstrap()?.is_some() && data_folder().join("member/wal").exists() {
        return Ok(());
    } else if bootstrap()?.is_none() {
        set_aside()?;
    }
    fs::DirBuilder::new().recursive(true).mode(0o700).create(data_folder())?;
    files::write(path(CURRENT).join(BOOTSTRAP), serde_json::to_vec(new)?)?;
    sync()
}

pub fn set_aside() -> Result<()> {
    if path(CURRENT).exists() {
        set_aside_in(Path::new(ETCD_FOLDER))?;
        sync()?;
    }
    Ok(())
}

/// What was set aside before gets the first free number, so that nothing is deleted.
fn set_aside_in(folder: &Path) -> Result<()> {
    let latest = folder.join(ASIDE);
    if latest.exists() {
        let mut names = (1..u32::MAX).map(|number| folder.join(format!("{ASIDE}-{number}")));
        fs::rename(&latest, names.find(|name| !name.exists()).context("no name is free")?)?;
    }
    Ok(fs::rename(folder.join(CURRENT), latest)?)
}

pub fn hold() -> Result<()> {
    files::write(path(RESTORED).join(HOLD), "")
}

pub fn is_held() -> bool {
    path(CURRENT).join(HOLD).exists()
}

pub fn release() -> Result<()> {
    files::remove(path(CURRENT).join(HOLD))
}

pub fn adopt() -> Result<()> {
    ensure!(path(RESTORED).join(BOOTSTRAP).exists(), "no snapshot was sent");
    set_aside()?;
    fs::rename(path(RESTORED), path(CURRENT))?;
    sync()
}

pub fn delete() -> Result<()> {
    set_aside().and_then(|()| files::remove(ETCD_FOLDER))
}

fn sync() -> Result<()> {
    Ok(nix::unistd::syncfs(File::open(ETCD_FOLDER)?)?)
}

/// kubeadm has etcd listen on the loopback address of the host's own family.
async fn on_loopback(port: u16) -> Option<Endpoint> {
    for ip in [IpAddr::from(Ipv4Addr::LOCALHOST), Ipv6Addr::LOCALHOST.into()] {
        if tokio::net::TcpStream::connect((ip, port)).await.is_ok() {
            return Some(endpoint(ip, port));
        }
    }
    None
}

pub async fn is_listening(port: u16) -> bool {
    on_loopback(port).await.is_some()
}

async fn ask(arguments: &[&str], deadline: Duration) -> Result<Vec<u8>> {
    ask_at(&on_loopback(PORT).await.context("etcd is not running")?, arguments, deadline).await
}

async fn ask_at(member: &Endpoint, arguments: &[&str], deadline: Duration) -> Result<Vec<u8>> {
    let access = [
        format!("--endpoints={member}"),
        format!("--cacert={CERTIFICATES}/etcd/ca.crt"),
        format!("--cert={CERTIFICATES}/etcd/healthcheck-client.crt"),
        format!("--key={CERTIFICATES}/etcd/healthcheck-client.key"),
        format!("--command-timeout={}s", deadline.as_secs() / 4),
        "--dial-timeout=10s".into(),
        "--write-out=json".into(),
    ];
    perform("etcdctl", &[&access.each_ref().map(String::as_str), arguments].concat(), deadline).await
}

/// Of the cluster and of this member. It needs no majority.
pub async fn ids() -> Result<(u64, u64)> {
    let status: Value = serde_json::from_slice(&ask(&["endpoint", "status"], SHORT).await?)?;
    let header = &status[0]["Status"]["header"];
    header["cluster_id"].as_u64().zip(header["member_id"].as_u64()).context("etcd gave no ids")
}

pub async fn members() -> Result<Vec<Member>> {
    let mut list: Value = serde_json::from_slice(&ask(&["member", "list"], SHORT).await?)?;
    Ok(serde_json::from_value(list["members"].take())?)
}

pub async fn add_learner(name: &HostName, address: IpAddr) -> Result<()> {
    ask(&["member", "add", name.as_str(), "--learner", "--peer-urls", &peer_url(address)], SHORT).await.map(drop)
}

pub async fn change(verb: &str, id: u64, address: Option<IpAddr>) -> Result<()> {
    let (id, url) = (format!("{id:x}"), address.map(|address| format!("--peer-urls={}", peer_url(address))));
    ask(&["member", verb, &id].into_iter().chain(url.as_deref()).collect::<Vec<&str>>(), SHORT).await.map(drop)
}

/// Drops what was overwritten or deleted before this revision.
pub async fn compact(revision: u64) -> Result<()> {
    match ask(&["compaction", "--physical", &revision.to_string()], LONG).await {
        Err(error) if error.to_string().contains("has been compacted") => Ok(()),
        result => result.map(drop),
    }
}

pub async fn defragment(member: &Endpoint) -> Result<()> {
    ask_at(member, &["defrag"], LONG).await.map(drop)
}

/// Returns whether there was such an alarm. etcdctl can only clear all, so it is not run while another is raised.
pub async fn clear_no_space() -> Result<bool> {
    const NO_SPACE: u64 = 1;
    let listed: Value = serde_json::from_slice(&ask(&["alarm", "list"], SHORT).await?)?;
    let Some(alarms) = listed["alarms"].as_array() else { return Ok(false) };
    ensure!(alarms.iter().all(|one| one["alarm"] == NO_SPACE), "a member is corrupt; see `billet cluster status`");
    ask(&["alarm", "disarm"], SHORT).await.map(|_| true)
}

pub async fn save(path: &Path) -> Result<()> {
    ask(&["snapshot", "save", &path.to_string_lossy()], LONG).await.map(drop)
}

/// Restores a snapshot into a new folder, has every page of the result checked, and returns how many keys it has.
pub async fn try_restore(snapshot: &Path, folder: &Path) -> Result<u64> {
    let target = format!("--data-dir={}", folder.display());
    perform("etcdutl", &["snapshot", "restore", &snapshot.to_string_lossy(), &target], LONG).await?;
    let database = folder.join("member/snap/db");
    let status =
        perform("etcdutl", &["snapshot", "status", "--write-out=json", &database.to_string_lossy()], LONG).await?;
    serde_json::from_slice::<Value>(&status)?["totalKey"].as_u64().context("etcdutl counts no keys in it")
}

/// The file has no name left, so it goes when it is closed.
pub async fn snapshot() -> Result<File> {
    let path = path("outgoing.db");
    save(&path).await?;
    let file = File::open(&path)?;
    files::remove(path).map(|()| file)
}

/// Makes the store of a new cluster with this one member. Nothing that runs is touched.
pub async fn restore(snapshot: &Path, config: &ControlPlaneConfig) -> Result<()> {
    let bootstrap = EtcdBootstrap::founding(&config.name, config.address)?;
    files::remove(path(RESTORED))?;
    let flags = [
        format!("--name={}", config.name),
        format!("--data-dir={}", path(RESTORED).join(DATA).display()),
        format!("--initial-cluster={}", bootstrap.peers.concat()),
        format!("--initial-cluster-token={}", bootstrap.token.as_deref().unwrap_or_default()),
        format!("--initial-advertise-peer-urls={}", peer_url(config.address)),
        // Whoever watches the cluster has seen later revisions than the snapshot's, and must list everything anew.
        "--bump-revision=1000000000".into(),
        "--mark-compacted".into(),
    ];
    let snapshot = snapshot.to_string_lossy();
    let arguments = [&["snapshot", "restore", &snapshot][..], &flags.each_ref().map(String::as_str)];
    perform("etcdutl", &arguments.concat(), LONG).await?;
    sync().and_then(|()| files::write(path(RESTORED).join(BOOTSTRAP), serde_json::to_vec(&bootstrap)?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn data_that_was_set_aside_outlasts_every_later_restore() {
        let folder = tempfile::tempdir().unwrap();
        for text in ["first", "second", "third"] {
            files::write(folder.path().join(CURRENT).join(DATA), text).unwrap();
            set_aside_in(folder.path()).unwrap();
        }
        let read = |name: &str| fs::read_to_string(folder.path().join(name).join(DATA)).unwrap();
        assert_eq!(["set-aside-1", "set-aside-2", "set-aside"].map(read), ["first", "second", "third"]);
    }
}
