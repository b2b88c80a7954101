//! Ships the logs of the agent, the kernel and the services, through a spool that outlasts an outage and a reboot.

mod formats;
mod spool;
mod tail;

use std::convert::Infallible;
use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use anyhow::Result;
use billet_api::config::{Certificates, Config, HostPort, Mirror};
use billet_sys::files;
use billet_sys::paths::{LOGS, LOGS_SPOOLED, MEMORY_SPOOL};
use billet_wire::syslog::Syslog;
use billet_wire::{LinkError, web};
use serde::{Deserialize, Serialize};
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

use self::spool::{Record, Spool};
use self::tail::Tail;
use super::overview::Overview;
use crate::model::status;
use crate::model::volumes::{DataVolume, Volumes};

const DISK_SPOOL: &str = "/var/lib/billet/spool";
/// In segments of 256 KiB.
const ON_DISK: usize = 128;
const IN_MEMORY: usize = 8;
const INTERVAL: Duration = Duration::from_secs(1);
const RETRY: Duration = Duration::from_secs(5);
const DATA_PATIENCE: Duration = Duration::from_secs(20);
const NAME_PATIENCE: Duration = Duration::from_secs(60);
/// So many failures in a row are a problem. The network takes a moment to come.
const TOLERANCE: u32 = 6;

enum Sink {
    Syslog(HostPort, Option<Box<Syslog>>),
    Otlp(Mirror),
}

/// What it takes to fill the spool. It is kept with the tail, for another process to go on from.
#[derive(Clone, Serialize, Deserialize)]
struct Plan {
    has_disk: bool,
    readers: Vec<String>,
    secrets: Vec<String>,
}

impl Plan {
    fn spool(&self) -> Spool {
        let (folder, limit) = if self.has_disk { (DISK_SPOOL, ON_DISK) } else { (MEMORY_SPOOL, IN_MEMORY) };
        let readers = Sink::NAMES.into_iter().filter(|name| self.readers.iter().any(|reader| reader == name));
        Spool::new(Path::new(folder), limit, &Vec::from_iter(readers))
    }

    /// Returns whether the logs had gained a line.
    fn take(&self, spool: &mut Spool) -> Result<bool> {
        let mut tail = files::read_json::<(Self, Tail)>(LOGS_SPOOLED).map(|(_, tail)| tail).unwrap_or_default();
        let records = tail.take(Path::new(LOGS), super::logs::clock(), &self.secrets);
        if !records.is_empty() {
            spool.append(&records)?;
            files::write(LOGS_SPOOLED, serde_json::to_vec(&(self, tail))?, files::SECRET)?;
        }
        Ok(!records.is_empty())
    }
}

/// Its work is done on another thread, because DATA may hang.
#[derive(Clone)]
struct Shared(Arc<Mutex<Spool>>);

impl Shared {
    async fn with<T: Send + 'static>(&self, work: impl FnOnce(&mut Spool) -> Result<T> + Send + 'static) -> Result<T> {
        let spool = self.0.clone();
        tokio::task::spawn_blocking(move || work(&mut spool.lock().unwrap_or_else(PoisonError::into_inner))).await?
    }
}

pub async fn run(host: &Overview) -> Result<Infallible> {
    let settings = |config: &Config| (config.logs.clone(), config.trust.clone());
    loop {
        let config = host.config.get().config.clone();
        let syslog = config.logs.syslog.clone().map(|server| Sink::Syslog(server, None));
        let sinks = [syslog, config.logs.otlp.clone().map(Sink::Otlp)];
        tokio::select! {
            failed = ship(host, &config, sinks) => return failed,
            _ = host.config.wait_for(|new| settings(&new.config) != settings(&config)) => {}
        }
        Sink::NAMES.into_iter().for_each(|name| status::note(name, ""));
    }
}

async fn ship(host: &Overview, config: &Config, [syslog, otlp]: [Option<Sink>; 2]) -> Result<Infallible> {
    if syslog.is_none() && otlp.is_none() {
        let _ = std::fs::remove_file(LOGS_SPOOLED);
        return std::future::pending().await;
    }
    let is_known = |volumes: &Volumes| !matches!(volumes.data, DataVolume::Pending);
    let _ = timeout(DATA_PATIENCE, host.volumes.wait_for(is_known)).await;
    let has_disk = host.volumes.get().has_data() && host.volumes.get().system_disk.is_some();
    let readers = syslog.iter().chain(&otlp).map(|sink| sink.name().into()).collect();
    let plan = Plan { has_disk, readers, secrets: Vec::new() };
    let spool = Shared(Arc::new(Mutex::new(plan.spool())));
    let authorities = config.logs.ca.clone().or_else(|| crate::update::authorities(config));
    let news = Notify::new();
    let send = async |sink: Option<Sink>| match sink {
        Some(sink) => deliver(host, &spool, sink, authorities.as_ref(), &news).await,
        None => std::future::pending().await,
    };
    tokio::select! {
        failed = collect(host, &plan, &spool, &news) => failed,
        failed = send(syslog) => failed,
        failed = send(otlp) => failed,
    }
}

/// `billet-agent spool-logs`: takes the lines of a shutdown, which the next boot ships. All else has ended by then.
pub fn spool_the_rest() -> Result<()> {
    let (plan, _): (Plan, Tail) = files::read_json(LOGS_SPOOLED)?;
    plan.take(&mut plan.spool()).map(drop)
}

async fn collect(host: &Overview, plan: &Plan, spool: &Shared, news: &Notify) -> Result<Infallible> {
    loop {
        let plan = Plan { secrets: host.config.get().secrets(), ..plan.clone() };
        let take = move |spool: &mut Spool| plan.take(spool);
        if spool.with(take).await? {
            news.notify_waiters();
        }
        sleep(INTERVAL).await;
    }
}

async fn deliver(
    host: &Overview,
    spool: &Shared,
    mut sink: Sink,
    authorities: Option<&Certificates>,
    news: &Notify,
) -> Result<Infallible> {
    // A new host is named by its statement, which can come after the network. Lines sent before would be nobody's.
    if host.name().is_empty() {
        let _ = timeout(NAME_PATIENCE, host.statement.wait_for(Option::is_some)).await;
    }
    let (name, mut failures) = (sink.name(), 0);
    loop {
        let more = news.notified();
        let (records, next) = spool.with(move |spool| spool.read(name)).await?;
        if records.is_empty() {
            more.await;
            continue;
        }
        let origin = formats::Origin { host: host.name(), fingerprint: host.fingerprint.to_string() };
        match sink.send(&origin, &records, authorities).await {
            Ok(()) => {
                failures = 0;
                status::fine(name, format!("shipping to {}", sink.place()));
            }
            // OTLP forbids sending these again, and they would hold up all that follow.
            Err(LinkError::Refused { status: 400 | 413, cause }) => {
                status::problem(name, format!("{} refuses some lines, which are lost: {cause}", sink.place()));
                sleep(RETRY).await;
            }
            Err(error) => {
                failures += 1;
                if failures >= TOLERANCE {
                    let cause = error.to_string().replace("cluster.ca", "logs.ca or trust.ca");
                    status::problem(name, format!("cannot ship to {}: {cause}; the lines are kept", sink.place()));
                }
                sleep(RETRY).await;
                continue;
            }
        }
        spool.with(move |spool| spool.commit(name, next)).await?;
    }
}

impl Sink {
    const NAMES: [&str; 2] = ["syslog", "otlp"];

    fn name(&self) -> &'static str {
        let [syslog, otlp] = Self::NAMES;
        if matches!(self, Self::Syslog(..)) { syslog } else { otlp }
    }

    fn place(&self) -> String {
        match self {
            Self::Syslog(server, _) => server.to_string(),
            Self::Otlp(url) => url.to_string(),
        }
    }

    async fn send(
        &mut self,
        origin: &formats::Origin,
        records: &[Record],
        authorities: Option<&Certificates>,
    ) -> Result<(), LinkError> {
        match self {
            Self::Syslog(server, kept) => {
                let authorities =
                    authorities.ok_or_else(|| LinkError::Unreachable("there is no authority to trust".into()))?;
                let mut link = match kept.take() {
                    Some(link) => link,
                    None => Syslog::connect(server, authorities).await?.into(),
                };
                link.send(&Vec::from_iter(records.iter().map(|record| formats::syslog(origin, record)))).await?;
                *kept = Some(link);
                Ok(())
            }
            Self::Otlp(url) => {
                let base = url.to_string();
                let url = format!("{}/v1/logs", base.trim_end_matches('/').trim_end_matches("/v1/logs"));
                web::post(&url, formats::otlp(origin, records).to_string().into(), authorities).await
            }
        }
    }
}
