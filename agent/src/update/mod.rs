//! Updates: fetches the release that the server asks for, boots it on trial, and keeps it or goes back.

mod boot_chain;
mod health;
mod ledger;
mod loader;
mod probe;
mod slot;
mod source;
mod stage;
mod trial;
mod workloads;

use std::cell::Cell;
use std::collections::BTreeSet;
use std::convert::Infallible;
use std::future::pending;
use std::net::IpAddr;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use anyhow::{Context, Result, anyhow, bail, ensure};
use billet_api::release::update::{EtcdHealth, Failure, Progress, Report, Wanted, Work};
use billet_api::text;
use billet_api::version::{Version, Versions};
use billet_disk::entries;
use billet_init::{last_resort, services};
use billet_sys::boot::{Boot, Start};
use billet_sys::modules::Index;
use billet_sys::trust::rotation;
use billet_sys::{files, firmware, now, uptime};
use tokio::time::{sleep, timeout};

pub use self::ledger::Ledger;
use self::ledger::{Fault, Finding};
use self::slot::Slots;
pub use self::source::authorities;
use self::trial::{Trial, Verdict};
use self::workloads::Baseline;
use crate::model::channel::{Input, Output};
use crate::model::link::LinkStatus;
use crate::model::network::View;
use crate::model::signer::Signer;
use crate::model::state::{LastGood, State, Stored};
use crate::model::volumes::Volumes;
use crate::model::{events, status};
use crate::probe::access::ApiAccess;
use crate::probe::contact::contact;

const COMPONENT: &str = "update";
const LOOK: Duration = Duration::from_secs(3);
/// A release that reaches the control plane within this time shows that the one before it could have, too.
const COUNTER_TRIAL: Duration = Duration::from_secs(120);
const LONGEST_PAUSE: Duration = Duration::from_secs(300);

pub struct Updates {
    pub boot: Arc<Boot>,
    pub state: State,
    pub signer: Signer,
    pub api: ApiAccess,
    pub link: Input<LinkStatus>,
    pub network: Input<View>,
    pub volumes: Input<Volumes>,
    pub etcd: Input<Option<EtcdHealth>>,
    pub wanted: Input<Option<Wanted>>,
    pub report: Output<Option<Report>>,
    /// Whether the other slot is about to be booted.
    pub is_leaving: Cell<bool>,
}

impl Updates {
    /// Those behind the system disk, and behind each link that has one of the host's addresses.
    fn vital_modules(&self) -> BTreeSet<String> {
        let (volumes, view) = (self.volumes.get(), self.network.get());
        let reachable: Vec<IpAddr> = view.reachable().collect();
        let uplinks = view.network.addresses.iter().filter(|address| reachable.contains(&address.ip()));
        let links = uplinks.map(|address| format!("/sys/class/net/{}", address.link));
        let folders = links.chain(volumes.own_disks().into_iter().map(|disk| format!("/sys/block/{disk}")));
        let index = Index::open().unwrap_or_default();
        folders.flat_map(|folder| billet_sys::hardware::modules_behind(&index, folder.as_ref())).collect()
    }
}

struct Updater<'a> {
    updates: &'a Updates,
    running: Versions,
    slots: Slots,
}

/// What this process knows of the idle slot.
#[derive(Default)]
struct IdleSlot {
    /// The release that it has verified there.
    staged: Option<Versions>,
    /// What a download that has not ended still lacks.
    plan: Option<stage::Plan>,
}

pub async fn run(updates: &Updates) -> Result<Infallible> {
    tokio::select! {
        failed = manage_releases(updates) => failed,
        never = report_etcd(updates) => match never {},
    }
}

/// Keeps etcd's health in the report up to date: a rollout takes no control-plane host out while a member is down.
async fn report_etcd(updates: &Updates) -> Infallible {
    let mut etcd = updates.etcd.clone();
    loop {
        let health = Option::clone(&etcd.latest());
        updates.report.modify(|report| report.iter_mut().for_each(|report| report.etcd = health.clone()));
        etcd.changed().await;
    }
}

async fn manage_releases(updates: &Updates) -> Result<Infallible> {
    let running = updates.boot.release.versions().map_err(|cause| anyhow!(cause))?;
    let report = Report {
        running,
        trial: None,
        previous: None,
        keys: vec![],
        unable: None,
        work: None,
        failed: vec![],
        etcd: Option::clone(&updates.etcd.get()),
        authorities: None,
    };
    let updater = match Updater::new(updates) {
        Ok(updater) => updater,
        Err(error) => {
            updates.report.set(Some(Report { unable: Some(format!("{error:#}")), ..report }));
            return pending().await;
        }
    };
    let (booted, all) = (updater.slots.booted, updater.slots.on_esp(|esp| esp.entries()).await?);
    let finding = updates.state.recall::<Ledger>().examine(&all, booted, &report.running.release);
    let trial = (finding == Finding::OnTrial).then(|| "it has just started".into());
    // A rollout must not go on while the host has restarts ahead of it.
    let trial = trial.or(rotation::unfinished().map(|_| "it is changing its keys".into()));
    updates.report.set(Some(Report { trial, ..report }));
    updater.note(|_| ())?;
    match finding {
        Finding::OnTrial => updater.stand_trial().await?,
        Finding::Returned(fault) => updater.take_note(fault).await?,
        Finding::Settled if all.iter().all(|entry| entry.is_good() || entry.side != booted) => {}
        Finding::Settled => updater.slots.on_esp(move |esp| esp.keep_side(booted)).await?,
    }
    last_resort::lift();
    updater.renew_boot_chain().await;
    updater.report(|report| report.trial = None);
    updates.api.config.wait_for(|effective| effective.enrolment.is_some()).await;
    let keys = updates.api.config.get().config.update.keys.clone();
    updater.note(|ledger| {
        ledger.keep(booted, &updater.running);
        if ledger.keys.is_empty() {
            ledger.keys = keys;
        }
    })?;
    updater.follow().await
}

/// Carries out `billet rollback`, all but the reboot. Returns the release that comes next.
pub async fn roll_back(updates: &Updates, rollback_cause: &str) -> Result<Version> {
    let updater = Updater::new(updates)?;
    let (idle, all) = (updater.slots.booted.other(), updater.slots.on_esp(|esp| esp.entries()).await?);
    let ledger: Ledger = updates.state.recall();
    let is_kept = all.iter().any(|entry| entry.side == idle && entry.is_good());
    let Some(previous) = ledger.sides.get(&idle).filter(|_| is_kept) else {
        bail!("the other slot holds no release that has run here; `billet reconcile --allow-downgrade` fetches one");
    };
    // No download may begin on the slot that is about to be booted.
    updates.is_leaving.set(true);
    let arranged = match ledger.examine(&all, idle.other(), &updater.running.release) {
        Finding::OnTrial => updater.abandon(Fault { cause: rollback_cause.into(), is_silence: false }).await,
        _ => {
            let contact = contact(&updates.api, &updates.link).await.ok();
            let servers = Vec::from_iter(contact.as_ref().map(|contact| contact.api_server.clone()));
            let skew = previous.check_fit(&servers, updates.api.config.get().control_plane().is_some());
            let baseline = if contact.is_some() { probe::baseline(&updates.api, &updater.running).await } else { None };
            let was_ready = contact.is_some_and(|contact| contact.unready.is_none());
            async { updater.arm(skew.map(|()| previous)?, was_ready, baseline, Some(rollback_cause.into())).await }
                .await
        }
    };
    arranged.inspect_err(|_| updates.is_leaving.set(false)).map(|()| previous.release.clone())
}

impl<'a> Updater<'a> {
    fn new(updates: &'a Updates) -> Result<Self> {
        let Start::Disk(disk) = &updates.boot.start else { bail!("it runs from memory, and boots what it is served") };
        // On trial, PID 1's deadline then takes the host back to a release that can open it.
        ensure!(updates.volumes.get().locked_disk.is_none(), "its disk is locked");
        let booted = firmware::booted_side().context("it was not started by the boot loader on its disk")?;
        let running = updates.boot.release.versions().map_err(|cause| anyhow!(cause))?;
        Ok(Self { updates, running, slots: Slots::find(&updates.boot, disk, booted)? })
    }

    /// Changes the ledger, and returns once that is on the disk.
    fn note<T>(&self, change: impl FnOnce(&mut Ledger) -> T) -> Result<T> {
        let (before, mut ledger) = (self.updates.state.recall::<Ledger>(), self.updates.state.recall::<Ledger>());
        let outcome = change(&mut ledger);
        if ledger != before {
            self.updates.state.save(&ledger)?;
        }
        self.report(|report| {
            report.previous = ledger.sides.get(&self.slots.booted.other()).map(|side| side.release.clone());
            report.unable = ledger.keys.is_empty().then(|| "its site config has no update.keys".into());
            (report.keys, report.failed) = (ledger.keys, ledger.failed);
        });
        Ok(outcome)
    }

    fn report(&self, change: impl FnOnce(&mut Report)) {
        self.updates.report.modify(|report| {
            if let Some(report) = report {
                change(report);
            }
        });
    }

    fn tell(&self, wanted: &Wanted, progress: Progress) {
        self.report(|report| report.work = Some(Work { rollout: wanted.rollout, progress }));
    }

    /// Returns only if the release is kept.
    async fn stand_trial(&self) -> Result<()> {
        let (release, booted) = (&self.running.release, self.slots.booted);
        let attempt = self.updates.state.recall::<Ledger>().attempt.filter(|attempt| attempt.release == *release);
        let length = Duration::from_secs(self.updates.api.config.get().config.update.trial_seconds.into());
        // The time counts from the boot, so that a child that keeps dying gains none.
        let mut trial = Trial::new(length, last_resort::trial_began());
        let was_ready = attempt.as_ref().is_none_or(|attempt| attempt.was_ready);
        let mut baseline = attempt.and_then(|attempt| attempt.baseline);
        let fault = loop {
            if baseline.is_none() {
                baseline = self.reconstruct_baseline(was_ready).await;
            }
            let health =
                probe::health(&self.updates.api, &self.updates.link, &self.running, was_ready, baseline.as_ref()).await;
            let verdict = trial.judge(health, uptime());
            last_resort::postpone(trial.deadline - length, trial.deadline)?;
            match verdict {
                Verdict::Wait(cause) => {
                    status::waiting(COMPONENT, format!("{release} is on trial: {cause}"));
                    self.report(|report| report.trial = Some(text::brief(&cause, 300)));
                }
                Verdict::GoBack(fault) => break fault,
                Verdict::Keep if self.updates.is_leaving.get() => {}
                Verdict::Keep => {
                    let root = self.updates.boot.root.clone();
                    if let Err(error) = slot::apart(move || slot::verify_root(&root)).await {
                        break Fault { cause: format!("{error:#}"), is_silence: false };
                    }
                    ensure!(!self.updates.is_leaving.get(), "a rollback has begun");
                    status::waiting(COMPONENT, format!("{release} is being kept"));
                    self.slots.on_esp(move |esp| esp.keep_side(booted)).await?;
                    self.note(|ledger| ledger.keep(booted, &self.running))?;
                    status::fine(COMPONENT, format!("{release} has passed its trial, and is kept"));
                    events::normal("ReleaseKept", &format!("{} has passed its trial", self.running));
                    return Ok(());
                }
            }
            sleep(LOOK).await;
        };
        let cause = format!("{release} has failed its trial: {}", fault.cause);
        status::problem(COMPONENT, format!("{cause}; going back"));
        self.abandon(fault).await?;
        services::shut_down(services::REBOOT, &cause)?;
        pending().await
    }

    /// `None` until the API server answers.
    async fn reconstruct_baseline(&self, was_ready: bool) -> Option<Baseline> {
        let pods = probe::own_pods(&self.updates.api).await?;
        // The ledger is the last thing that a release writes before it stops its pods.
        let written = Path::new(files::STATE).join(Ledger::FILE).metadata().and_then(|file| file.modified());
        let then = match written.ok().and_then(|time| time.duration_since(UNIX_EPOCH).ok()) {
            Some(time) => time.as_secs(),
            None => now().saturating_sub(uptime().as_secs()),
        };
        let baseline = workloads::reconstruct(&pods, then, was_ready);
        // This boot will change the pods, so a second try of the release could not work it out again.
        let _ = self.note(|ledger| ledger.attempt.as_mut().map(|attempt| attempt.baseline = Some(baseline.clone())));
        Some(baseline)
    }

    /// Has the other side booted next, in place of this one on trial.
    async fn abandon(&self, fault: Fault) -> Result<()> {
        let (booted, fault) = (self.slots.booted, Fault { cause: text::brief(&fault.cause, 400), ..fault });
        // Going back matters more than saying why.
        let _ = self.note(|ledger| ledger.attempt.as_mut().map(|attempt| attempt.fault = Some(fault)));
        self.slots.on_esp(move |esp| esp.drop_side(booted)).await
    }

    /// After a return from the other side.
    async fn take_note(&self, fault: Option<Fault>) -> Result<()> {
        let reach = async {
            while fault.as_ref().is_some_and(|fault| fault.is_silence)
                && contact(&self.updates.api, &self.updates.link).await.is_err()
            {
                sleep(LOOK).await;
            }
        };
        let (booted, is_reached) = (self.slots.booted, timeout(COUNTER_TRIAL, reach).await.is_ok());
        match self.note(|ledger| (ledger.give_up(booted, fault, is_reached), ledger.attempt.clone()))? {
            (Some(Failure { release, cause, .. }), _) => {
                events::warning("RolledBack", &format!("{release} has failed: {cause}"))
            }
            (None, Some(attempt)) => {
                status::fine(COMPONENT, format!("{} is not held to blame, and gets another trial", attempt.release))
            }
            (None, None) => {}
        }
        self.slots.on_esp(move |esp| esp.drop_side(booted.other())).await
    }

    /// Does as the server says, for as long as the host runs.
    async fn follow(&self) -> Result<Infallible> {
        let mut wanted_releases = self.updates.wanted.clone();
        let mut slot = IdleSlot::default();
        let ledger: Ledger = self.updates.state.recall();
        let left =
            ledger.failed.first().map(|last| format!(", having gone back from {}: {}", last.release, last.cause));
        status::fine(COMPONENT, format!("running {}{}", self.running.release, left.unwrap_or_default()));
        loop {
            let wanted = wanted_releases.latest();
            let work = async {
                match &*wanted {
                    Some(wanted) => self.pursue(wanted, &mut slot).await,
                    None => Ok(()),
                }?;
                status::clear(COMPONENT);
                self.report(|report| drop(report.work.take_if(|work| work.progress != Progress::Staged)));
                pending::<Result<()>>().await
            };
            tokio::select! {
                () = wanted_releases.changed() => {}
                failed = work => failed?,
            }
        }
    }

    /// Returns when there is no more to do for now.
    async fn pursue(&self, wanted: &Wanted, slot: &mut IdleSlot) -> Result<()> {
        let (release, mut pause) = (&wanted.release, LOOK);
        let has_failed = self.note(|ledger| {
            ledger.retry = wanted.retry;
            Failure::find(&ledger.failed, release, wanted.retry).is_some()
        })?;
        while !has_failed && *release != self.running.release && !self.updates.is_leaving.get() {
            let Err(error) = self.advance(wanted, slot).await else { break };
            let cause = text::brief(&format!("{error:#}"), 400);
            status::problem(COMPONENT, format!("cannot update to {release}: {cause}"));
            let is_refused = error.is::<stage::Refusal>();
            self.tell(wanted, if is_refused { Progress::Refused { cause } } else { Progress::Stuck { cause } });
            pause = if is_refused { LONGEST_PAUSE } else { (pause * 2).min(LONGEST_PAUSE) };
            sleep(pause).await;
        }
        Ok(())
    }

    async fn advance(&self, wanted: &Wanted, IdleSlot { staged, plan }: &mut IdleSlot) -> Result<()> {
        let (release, idle) = (&wanted.release, self.slots.booted.other());
        staged.take_if(|staged| staged.release != *release);
        let versions = match staged {
            Some(versions) => versions,
            None => {
                if self.updates.report.get().iter().any(|report| report.progress(wanted.rollout).is_none()) {
                    self.tell(wanted, Progress::Fetching { percent: 0 });
                }
                staged.insert(stage::run(self, wanted, plan).await?)
            }
        };
        self.tell(wanted, Progress::Staged);
        status::fine(COMPONENT, format!("{release} is in the idle slot"));
        if !wanted.restart {
            return Ok(());
        }
        loop {
            // A trial that began in an outage could only fail.
            match contact(&self.updates.api, &self.updates.link).await {
                Ok(contact) => {
                    versions
                        .check_fit(&[contact.api_server], self.updates.api.config.get().control_plane().is_some())
                        .context(stage::Refusal)?;
                    self.arm(
                        versions,
                        contact.unready.is_none(),
                        probe::baseline(&self.updates.api, &self.running).await,
                        None,
                    )
                    .await?;
                    let next = self.slots.on_esp(|esp| Ok(entries::next(&esp.entries()?).map(|entry| entry.side)));
                    ensure!(next.await? == Some(idle), "the ESP has not taken the new boot entry");
                    self.updates.is_leaving.set(true);
                    return services::shut_down(services::REBOOT, &format!("it was updated to {release}"));
                }
                Err(cause) => status::waiting(COMPONENT, format!("{release} is not tried while {cause}")),
            }
            sleep(LOOK).await;
        }
    }

    /// Has the idle side booted next, on trial.
    async fn arm(
        &self,
        versions: &Versions,
        was_ready: bool,
        baseline: Option<Baseline>,
        rollback_cause: Option<String>,
    ) -> Result<()> {
        let idle = self.slots.booted.other();
        status::waiting(COMPONENT, format!("{} is next to be booted", versions.release));
        loader::clear_overrides()?;
        if rollback_cause.is_none() {
            self.updates.state.save(&LastGood { provision: self.updates.state.recall() })?;
        }
        self.note(|ledger| ledger.begin(&versions.release, was_ready, baseline, rollback_cause))?;
        self.slots.on_esp(move |esp| esp.try_side(idle)).await
    }
}
