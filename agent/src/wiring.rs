//! PID 1's child: identity, network, enrolment, and the settings of the Kubernetes services.
//!
//! It may die at any moment and start again: each part looks at what is there and adds what is missing.

mod attest;
mod clock;
mod control_plane;
mod credentials;
mod dashboard;
mod enrol;
mod esp;
mod events;
mod facts;
mod health;
mod hosts_file;
mod http;
mod install;
mod kube;
mod manage;
mod node_ips;
mod power;
mod provision;
mod publish;
mod recover;
pub mod settings;
mod sntp;
pub mod state;
mod state_volume;
pub mod status;
mod storage;
mod sysctls;
mod update;
mod vault;

use std::cell::{Cell, RefCell};
use std::convert::Infallible;
use std::path::Path;
use std::sync::Once;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use billet_api::config::Config;
use billet_api::control_plane::{RELAY, endpoint};
use billet_api::identity::HostKey;
use billet_api::message::Provision;
use billet_api::ops::{Delivery, Finding};
use billet_api::statement::Statement;
use billet_api::update::{Report, Wanted};
use billet_wire::Client;
use tokio::sync::mpsc::{self, UnboundedSender};
use tokio::sync::watch::Sender;

use self::credentials::Enrolment;
use self::provision::Keeper;
use self::state::{KopsConfig, LastGood, State};
use self::status::Phase;
use crate::drivers::Drivers;
use crate::init::{Boot, Start};
use crate::trust::seal::Purpose;
use crate::{disk_links, files, kernel_log, modules, net};

/// What the parts share. Each value has one writer.
pub struct Node {
    boot: Boot,
    state: State,
    key: HostKey,
    /// From the image, the ESP, the command line and the cluster's HostConfigs.
    site_config: Sender<Config>,
    /// Those HostConfigs and their secrets.
    provision: RefCell<Keeper>,
    logins: Sender<Provision>,
    /// Whether the network settings may yet be undone.
    on_trial: Sender<bool>,
    /// Signals that a config's trial has something for the server to hear, or needs to hear from the server.
    config_news: Sender<()>,
    /// The disk that STATE is on, unless it is in memory.
    home: Sender<Option<String>>,
    /// Whether every device has been offered a driver.
    scanned: Sender<bool>,
    /// Whether DATA is mounted.
    data: Sender<bool>,
    network: Sender<net::View>,
    statement: Sender<Option<Statement>>,
    enrolment: Sender<Option<Enrolment>>,
    /// Whether kubelet must be stopped for now.
    kubelet_paused: Sender<bool>,
    /// Whether the API server's version lets kubelet start, once that is known.
    is_admitted: Sender<Option<bool>>,
    node_ips: Sender<Vec<std::net::IpAddr>>,
    /// What the services' settings were last written for.
    applied: Sender<Option<kube::Applied>>,
    /// The cluster's Nodes, if they are needed and known.
    nodes: Sender<Option<kube::Nodes>>,
    pod_routes: Sender<Option<net::PodRoutes>>,
    clock: clock::Clock,
    /// How the last call on a server went.
    standing: RefCell<health::Standing>,
    /// Whether a server has approved the host, as far as that decides who may read its record over HTTP.
    is_approved: Sender<Option<bool>>,
    is_api_away: Cell<bool>,
    /// When a server last said that the host is approved, and whether it told of an outage.
    heard: Cell<Option<(Instant, bool)>>,
    wanted: Sender<Option<Wanted>>,
    updates: Sender<Option<Report>>,
    /// Whether the other slot is about to be booted.
    is_leaving: Cell<bool>,
    findings: Sender<Vec<Finding>>,
    /// Each with the connection that it came on. The server hands out one at a time.
    orders: UnboundedSender<(Delivery, Client)>,
}

impl Node {
    /// The site config, with its gaps filled from what the server said.
    fn config(&self) -> Config {
        let mut config = self.site_config.borrow().clone();
        if let Some(enrolment) = &*self.enrolment.borrow() {
            enrolment.fill(&mut config.cluster);
        }
        if !config.cluster.api_servers.is_empty() {
            config.cluster.api_server = Some(endpoint(RELAY.0, RELAY.1));
        }
        config
    }

    /// The host's address in a control plane, if it is in one.
    fn control_plane(&self) -> Option<std::net::IpAddr> {
        self.enrolment.borrow().as_ref()?.more.control_plane
    }
}

pub fn run() -> Result<()> {
    let boot: Boot = files::read_json(files::BOOT).context("this is not a Billet host")?;
    // A panic on any thread ends the child, and PID 1 starts a whole one.
    std::panic::set_hook(Box::new(|panic| {
        eprintln!("{}", panic.to_string().replace('\n', " "));
        std::process::exit(101);
    }));
    tracing_subscriber::fmt().with_writer(std::io::stderr).with_target(false).init();
    std::fs::write("/proc/self/oom_score_adj", "-999")?;

    let (mut buttons, scanned) = (power::Buttons::default(), Sender::new(false));
    let signal = scanned.clone();
    let mut after_scan = move || {
        buttons.rescan();
        disk_links::converge();
        // Any sooner, it would hold up the network's drivers.
        if !*signal.borrow() {
            std::thread::spawn(kube::read_ahead);
        }
        update(&signal, true);
    };
    std::thread::spawn(move || persist("drivers", || Drivers::default().follow(&mut after_scan)));
    std::thread::spawn(kernel_log::follow);
    std::thread::spawn(status::remind);
    modules::load_ahead(&esp::MODULES);

    attest::enrol_keys(&boot);
    let state = State::at(Path::new(files::STATE));
    let home = persist("disk", || install::find_home(&boot, &state));
    let clock = clock::Clock::start(boot.release.built, &state);
    let data = Sender::new(false);
    // A host that runs from memory may be about to restart into its disk.
    if matches!(boot.start, Start::Disk(_)) {
        mount_data(home.clone(), &state, &data);
    }
    let keeper = Keeper::new(settings::load(&boot, &state), state.recall::<KopsConfig>().provision, state.recall());
    let mut keeper = keeper.or_last_good(&state.recall::<LastGood>().provision);
    keeper.unfinished = state.recall();
    keeper.kubernetes = boot.release.kubernetes.parse().ok();

    let seed = Purpose::Identity.key().ok().filter(|_| home.is_none()).map(|seed| seed.0);
    let (key, mut enrolment) = (persist("identity", || state.host_key(seed)), state.enrolment());
    // The steward signs anew at each boot, and kubelet had better wait for that than be restarted.
    enrolment.iter_mut().filter(|held| held.more.control_plane.is_some()).for_each(|held| held.serving = None);
    status::identify(key.fingerprint(), enrolment.as_ref().is_some_and(|held| !held.more.revoked));
    keeper.is_joining = enrolment.as_ref().is_none_or(|held| held.more.revoked);
    status::enter(Phase::Identity);
    let (orders, to_do) = mpsc::unbounded_channel();
    let node = Node {
        enrolment: Sender::new(enrolment),
        home: Sender::new(home),
        scanned,
        network: Sender::default(),
        statement: Sender::default(),
        kubelet_paused: Sender::default(),
        node_ips: Sender::default(),
        boot,
        state,
        key,
        site_config: Sender::new(keeper.config().clone()),
        logins: Sender::new(keeper.logins()),
        provision: keeper.into(),
        on_trial: Sender::default(),
        config_news: Sender::default(),
        data,
        applied: Sender::default(),
        nodes: Sender::default(),
        pod_routes: Sender::default(),
        clock,
        standing: RefCell::default(),
        is_approved: Sender::default(),
        is_api_away: Cell::default(),
        is_admitted: Sender::default(),
        heard: Cell::default(),
        wanted: Sender::default(),
        updates: Sender::default(),
        is_leaving: Cell::default(),
        findings: Sender::default(),
        orders,
    };
    status::enter(Phase::Network);
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    runtime.block_on(converge(&node, to_do));
    Ok(())
}

/// Never returns.
async fn converge(node: &Node, orders: manage::Orders) {
    let network =
        async || net::run(node.site_config.subscribe(), node.pod_routes.subscribe(), &node.state, &node.network).await;
    tokio::select! {
        () = keep("network", network) => {}
        () = keep("install", async || install::run(node).await) => {}
        () = keep("sysctls", async || sysctls::run(node).await) => {}
        never = manage::run(node, orders) => match never {},
        () = keep("doctor", async || health::run(node).await) => {}
        () = keep("dashboard", async || dashboard::run(node).await) => {}
        () = keep("events", async || events::run(node).await) => {}
        () = keep("roster", async || kube::roster::run(node).await) => {}
        () = keep("record", async || publish::sign(node).await) => {}
        () = keep("esp", async || publish::to_esp(node).await) => {}
        () = keep("http", async || publish::over_http(node).await) => {}
        () = keep("clock", async || clock::run(node).await) => {}
        () = keep("enrolment", async || enrol::run(node).await) => {}
        () = keep("config trial", async || provision::run(node).await) => {}
        () = keep("control plane", async || control_plane::run(node).await) => {}
        () = keep("api server", async || kube::relay::run(node).await) => {}
        () = keep("rejoin", async || kube::rejoin::run(node).await) => {}
        () = keep("node-ip", async || node_ips::run(node).await) => {}
        () = keep("hosts", async || hosts_file::run(node).await) => {}
        () = keep("images", async || kube::images::serve(&node.boot).await) => {}
        () = keep("nodes", async || kube::nodes::run(node).await) => {}
        () = keep("pods", async || kube::pods::run(node).await) => {}
        () = keep("cloud", async || kube::cloud::run(node).await) => {}
        () = keep("update", async || update::run(node).await) => {}
        () = keep("version", async || kube::admission::run(node).await) => {}
        () = keep("kubelet", async || kube::run(node).await) => {}
    }
}

/// Has DATA mounted and looked after in the background, unless that has begun.
fn mount_data(home: Option<String>, state: &State, mounted: &Sender<bool>) {
    static BEGUN: Once = Once::new();
    let (state, mounted) = (state.clone(), mounted.clone());
    let work = move || {
        persist("data", || storage::prepare_data(home.as_deref(), &state));
        mounted.send_replace(true);
        recover::watch();
    };
    BEGUN.call_once(|| drop(std::thread::spawn(work)));
}

const RETRY: Duration = Duration::from_secs(5);

/// Repeats a step until it succeeds, showing why it has not.
pub fn persist<T>(part: &'static str, mut step: impl FnMut() -> Result<T>) -> T {
    loop {
        match step() {
            Ok(value) => {
                status::clear(part);
                return value;
            }
            Err(error) => status::problem(part, format!("{error:#}")),
        }
        std::thread::sleep(RETRY);
    }
}

/// Starts a part again whenever it fails, showing why.
pub async fn keep(part: &'static str, run: impl AsyncFn() -> Result<Infallible>) {
    loop {
        let mut running = Box::pin(run());
        let Err(error) = match tokio::time::timeout(2 * RETRY, &mut running).await {
            Ok(failed) => failed,
            Err(_) => {
                status::recovered(part);
                running.await
            }
        };
        status::failed(part, format!("{error:#}"));
        tokio::time::sleep(RETRY).await;
    }
}

/// Publishes a value, and wakes its readers only if it is new.
pub fn update<T: PartialEq>(sender: &Sender<T>, value: T) {
    sender.send_if_modified(|old| {
        let changed = *old != value;
        *old = value;
        changed
    });
}
