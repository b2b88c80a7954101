//! PID 1's child: makes the channels, and starts the components.
//!
//! It may die at any moment and start again: each component looks at what is there and adds what is missing.

mod early;
#[cfg(test)]
mod fixtures;

use std::cell::{Cell, RefCell};
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use billet_init::services;
use billet_sys::boot::Boot;
use billet_sys::{files, paths};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::runtime;
use tokio::sync::mpsc;

use self::early::Foundation;
use crate::config::{self, Configurator};
use crate::enrol::control_plane::{self, ControlPlane};
use crate::enrol::{self, Session};
use crate::firewall::{self, Firewall};
use crate::identity::record::{self, RecordPublisher};
use crate::kube::daemons::Daemons;
use crate::kube::node_ips::{NodeIpChooser, NodeIps};
use crate::kube::pods::PodNetwork;
use crate::kube::rejoin::Rejoin;
use crate::kube::relay::Relay;
use crate::kube::version_skew::SkewCheck;
use crate::kube::{self, other_plugin};
use crate::model::channel::{Input, Output, requests};
use crate::model::kube::KubeletHolds;
use crate::model::status::{self, Phase};
use crate::model::supervise::supervise;
use crate::net::{self, Network};
use crate::ops::commands::Commands;
use crate::ops::doctor::{self, Doctor};
use crate::ops::overview::Overview;
use crate::ops::{self, metrics};
use crate::policy::{self, Policies};
use crate::probe::access::ApiAccess;
use crate::storage::install::{self, Installer};
use crate::storage::{declared, mirror};
use crate::time::{self, Timekeeper};
use crate::tunnels;
use crate::tunnels::declared::Declared;
use crate::tunnels::mesh::{self, Mesh};
use crate::update::{self, Updates};

pub fn run() -> Result<()> {
    let boot: Boot = files::read_json(paths::BOOT).context("this is not a Billet host")?;
    // A panic on any thread ends the child, and PID 1 starts a whole one.
    std::panic::set_hook(Box::new(|panic| {
        eprintln!("{}", panic.to_string().replace('\n', " "));
        std::process::exit(101);
    }));
    tracing_subscriber::fmt().with_writer(std::io::stderr).with_target(false).init();
    if let Err(error) = std::fs::write("/proc/self/oom_score_adj", "-999") {
        tracing::warn!("cannot keep the kernel from killing the agent when memory runs out: {error}");
    }
    let foundation = early::start(Arc::new(boot));
    let Err(error) = new_runtime()?.block_on(connect(foundation));
    Err(error)
}

fn new_runtime() -> std::io::Result<runtime::Runtime> {
    // Longer than the checks are apart that need a thread. Starting one costs more than they do.
    runtime::Builder::new_current_thread().thread_keep_alive(Duration::from_secs(90)).enable_all().build()
}

/// Runs the network on a thread of its own, and returns a value that changes for as long as that thread is not stuck.
fn start_network(network: Network) -> Result<Input<u64>> {
    let runtime = new_runtime()?;
    let ticks = Output::new(0);
    let input = ticks.input();
    let tick = async move {
        loop {
            tokio::time::sleep(services::HEARTBEAT_INTERVAL).await;
            ticks.modify(|count| *count += 1);
        }
    };
    let run = async move || {
        tokio::select! {
            never = supervise("network", async || net::run(&network).await) => never,
            never = tick => never,
        }
    };
    std::thread::Builder::new().spawn(move || runtime.block_on(run()))?;
    Ok(input)
}

/// A heartbeat takes both the network's thread and this one.
async fn send_heartbeats(mut network_ticks: Input<u64>) -> Result<Infallible> {
    loop {
        services::send_heartbeat()?;
        network_ticks.changed().await;
    }
}

async fn connect(foundation: Foundation) -> Result<Infallible> {
    let Foundation { boot, storage, signer, credentials, clock, local, drivers_loaded } = foundation;
    let state = storage.state.clone();
    let fingerprint = signer.fingerprint();
    let kubernetes: Option<billet_api::version::Version> = boot.release.kubernetes.parse().ok();

    let (to_config, config_events) = requests();
    let (to_clock, server_times) = requests();
    let (to_storage, data_resets) = requests();
    let (to_ops, host_commands) = mpsc::unbounded_channel();
    let install_settings = early::install_settings(&local);
    let configurator =
        Configurator::new(local, kubernetes.clone(), state.clone(), credentials.enrolment.input(), config_events);
    let config = configurator.effective.input();
    let volumes = storage.volumes.input();
    let link = Output::default();
    let wanted_release = Output::default();
    let etcd = Output::default();
    let statement = Output::default();
    let update_report = Output::default();
    let nodes = Output::default();
    let chosen_ips = Output::default();
    let node_ips = Output::default();
    let floating = Output::default();
    let pod_routes = Output::default();
    let kube_status = Output::default();
    let findings = Output::default();
    let problem = Output::default();
    let health = Output::default();
    let holds = KubeletHolds::default();
    let api = ApiAccess { config: config.clone(), node_ips: chosen_ips.input() };

    status::enter(Phase::Network);
    let network = Network {
        config: config.clone(),
        pod_routes: pod_routes.input(),
        node_ips: chosen_ips.input(),
        floating: floating.input(),
        leases: Output::new(state.recall()),
        view: Output::default(),
    };
    let view = network.view.input();
    let save_leases = net::save_leases(network.leases.input(), &state);
    let network_ticks = start_network(network)?;

    let config_observer = config::Observer {
        api: api.clone(),
        link: link.input(),
        kube: kube_status.input(),
        nodes: nodes.input(),
        network: view.clone(),
        volumes: volumes.clone(),
    };
    let installer =
        Installer { boot: boot.clone(), local: install_settings, config: config.clone(), storage: storage.clone() };
    let timekeeper = Timekeeper { clock, config: config.clone(), network: view.clone(), server_times };
    let publisher = RecordPublisher {
        boot: boot.clone(),
        signer: signer.clone(),
        config: config.clone(),
        network: view.clone(),
        volumes: volumes.clone(),
        link: link.input(),
        drivers_loaded,
        statement,
        public_record: Output::default(),
    };
    let updates = Updates {
        boot: boot.clone(),
        state: state.clone(),
        signer: signer.clone(),
        api: api.clone(),
        link: link.input(),
        network: view.clone(),
        volumes: volumes.clone(),
        etcd: etcd.input(),
        wanted: wanted_release.input(),
        report: update_report,
        is_leaving: Cell::new(false),
    };
    let control_plane = ControlPlane {
        boot: boot.clone(),
        signer: signer.clone(),
        config: config.clone(),
        network: view.clone(),
        node_ips: node_ips.input(),
        volumes: volumes.clone(),
        credentials: credentials.clone(),
        etcd,
        floating,
    };
    let session = Session {
        boot: boot.clone(),
        signer: signer.clone(),
        config: config.clone(),
        config_status: configurator.status.input(),
        clock: timekeeper.clock.status.input(),
        network: view.clone(),
        node_ips: node_ips.input(),
        statement: publisher.statement.input(),
        update_report: updates.report.input(),
        problem: problem.input(),
        volumes: volumes.clone(),
        to_config,
        to_clock,
        to_storage,
        to_ops,
        kubelet_holds: holds.clone(),
        credentials,
        link,
        wanted_release,
        native_outcome: RefCell::default(),
        turn: Default::default(),
    };

    let daemons = Daemons {
        boot: boot.clone(),
        fingerprint,
        config: config.clone(),
        node_ips: node_ips.input(),
        chosen_ips: chosen_ips.input(),
        former_ips: state.recall::<NodeIps>().ips,
        volumes: volumes.clone(),
        holds: holds.clone(),
        status: kube_status.clone(),
    };
    let policies =
        Policies { api: api.clone(), kube: kube_status.input(), obstacle: Output::new(Some(policy::UNLISTED.into())) };
    let firewall = Firewall {
        config: config.clone(),
        nodes: nodes.input(),
        network: view.clone(),
        has_control_plane_image: boot.release.control_plane,
        rules: Output::default(),
    };
    let mesh = Mesh {
        signer: signer.clone(),
        state: state.clone(),
        api: api.clone(),
        network: view.clone(),
        nodes: nodes.input(),
        ranges: Output::default(),
        advert: Output::default(),
        shown: Output::default(),
    };
    let tunnels =
        Declared { signer: signer.clone(), config: config.clone(), network: view.clone(), states: Output::default() };
    let pod_network = PodNetwork {
        config: config.clone(),
        network: view.clone(),
        nodes: nodes.input(),
        node_ips: chosen_ips.input(),
        policy_obstacle: policies.obstacle.input(),
        other_plugin: Output::new(state.recall()),
        routes: pod_routes,
        status: kube_status.clone(),
    };
    let chooser = NodeIpChooser {
        state: state.clone(),
        config: config.clone(),
        network: view.clone(),
        nodes: nodes.input(),
        node_ips: chosen_ips,
        status: kube_status.clone(),
    };
    let skew_check = SkewCheck {
        kubelet: kubernetes.clone(),
        state: state.clone(),
        api: api.clone(),
        holds: holds.clone(),
        status: kube_status.clone(),
    };
    let rejoin = Rejoin { config: config.clone(), nodes: nodes.input(), link: session.link.input(), holds };
    let relay = Relay { api: api.clone(), fingerprint };

    let overview = Overview {
        boot: boot.clone(),
        fingerprint,
        config: config.clone(),
        statement: publisher.statement.input(),
        network: view.clone(),
        node_ips: node_ips.input(),
        firewall: firewall.rules.input(),
        mesh: mesh.shown.input(),
        tunnels: tunnels.states.input(),
        volumes: volumes.clone(),
        health: health.input(),
        kube: kube_status.input(),
        update_report: updates.report.input(),
    };
    let observer = doctor::Observer {
        kubernetes,
        api: api.clone(),
        config_status: configurator.status.input(),
        network: view,
        clock: timekeeper.clock.status.input(),
        link: session.link.input(),
        volumes,
        kube: kube_status.input(),
        nodes: nodes.input(),
        etcd: control_plane.etcd.input(),
    };
    let metrics = metrics::Sources {
        version: boot.release.version.clone(),
        release: boot.release.name.as_ref().map_or_else(|| boot.release.version.clone(), ToString::to_string),
        config: config.clone(),
        findings: findings.input(),
        health: health.input(),
    };
    let doctor = Doctor { overview: &overview, observer, findings, problem };
    let commands = Commands {
        signer: &signer,
        overview: &overview,
        doctor: &doctor,
        metrics: &metrics,
        storage: &storage,
        updates: &updates,
    };

    // The names are those that the console and `billet status` show.
    let tasks: Vec<Task<'_>> = vec![
        Box::pin(supervise("heartbeat", async || send_heartbeats(network_ticks.clone()).await)),
        Box::pin(configurator.run(&config_observer)),
        Box::pin(save_leases),
        Box::pin(storage.serve(&data_resets)),
        Box::pin(supervise("volumes", async || declared::run(&storage, config.clone()).await)),
        Box::pin(supervise("mirror", async || mirror::run(&boot, &storage, config.clone()).await)),
        Box::pin(supervise("install", async || install::run(&installer).await)),
        Box::pin(time::run(&timekeeper)),
        Box::pin(supervise("record", async || record::sign(&publisher).await)),
        Box::pin(supervise("esp", async || record::to_esp(&publisher).await)),
        Box::pin(record::expose(&publisher)),
        Box::pin(control_plane::follow_etcd(&control_plane)),
        Box::pin(supervise("control plane", async || control_plane::run(&control_plane).await)),
        Box::pin(supervise("enrolment", async || enrol::run(&session).await)),
        Box::pin(supervise("update", async || update::run(&updates).await)),
        Box::pin(supervise("modules", async || kube::modules::run(config.clone()).await)),
        Box::pin(supervise("sysctls", async || kube::sysctls::run(config.clone()).await)),
        Box::pin(supervise("hosts", async || kube::hosts_file::run(config.clone(), &node_ips.input()).await)),
        Box::pin(supervise("images", async || kube::images::serve(&boot).await)),
        Box::pin(supervise("api server", async || kube::relay::run(&relay).await)),
        Box::pin(kube::node_ips::run(&chooser)),
        Box::pin(skew_check.run()),
        Box::pin(supervise("kubelet", async || daemons.run().await)),
        Box::pin(kube::nodes::run(&api, &nodes, &kube_status)),
        Box::pin(supervise("pods", async || pod_network.run().await)),
        Box::pin(supervise("plugins", async || {
            other_plugin::follow(&state, &pod_network.other_plugin, &nodes.input()).await
        })),
        Box::pin(supervise("network policy", async || policy::run(&policies).await)),
        Box::pin(supervise("firewall", async || firewall::run(&firewall).await)),
        Box::pin(supervise("wireguard", async || tunnels::declared::run(&tunnels).await)),
        Box::pin(supervise("mesh", async || mesh::run(&mesh).await)),
        Box::pin(supervise("mesh advert", async || mesh::publish(&mesh).await)),
        Box::pin(mesh::choose_node_ips(&mesh, &node_ips)),
        Box::pin(kube::cloud::run(config.clone(), nodes.input(), api.node_ips.clone())),
        Box::pin(rejoin.run()),
        Box::pin(supervise("shutdown", async || kube::shutdown::notes::run(&api).await)),
        Box::pin(ops::commands::run(&commands, host_commands)),
        Box::pin(supervise("sensors", async || ops::health::run(&health).await)),
        Box::pin(doctor::run(&doctor)),
        Box::pin(ops::dashboard::run(&overview, doctor.findings.input())),
        Box::pin(supervise("log shipping", async || ops::shipping::run(&overview).await)),
        Box::pin(ops::events::run(&api)),
        Box::pin(supervise("http", async || metrics::serve(metrics.clone(), publisher.public_record.input()).await)),
    ];
    FuturesUnordered::from_iter(tasks).next().await.context("the agent has no tasks")
}

/// Each has its own waker, so an event wakes only the task that waits for it.
type Task<'a> = std::pin::Pin<Box<dyn Future<Output = Infallible> + 'a>>;
