//! A host without a VM. It speaks through the agent's own code, but can be made to ask for anything.

use std::net::Ipv4Addr;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result};
use billet_api::config::{Enrol, RemoteConfig, Source};
use billet_api::enrol::message::{ConfigReport, HOLD, Issued, Standing};
use billet_api::identity::record::{FINGERPRINT_LABEL, Record};
use billet_api::identity::statement::{Facts, Statement};
use billet_api::identity::{HostKey, PublicKey};
use billet_api::release::update;
use billet_qemu::{output, wait_for};
use billet_wire::{Client, LinkError, Request};
use serde_json::{Value, json};
use tokio::net::TcpSocket;
use tokio::time::timeout;

use super::{Site, words};

pub struct Simulated {
    pub key: HostKey,
    pub statement: Statement,
    pub enrol: Enrol,
}

impl Simulated {
    pub fn new(site: &Site, name: &str) -> Result<Self> {
        Self::with_serial(site, name, "")
    }

    pub fn with_serial(site: &Site, name: &str, serial: &str) -> Result<Self> {
        Self::with_facts(site, name, &Facts { serial: serial.into(), ..Facts::default() })
    }

    pub fn with_facts(site: &Site, name: &str, facts: &Facts) -> Result<Self> {
        let mut seed = [0; 32];
        getrandom::fill(&mut seed)?;
        let key = HostKey::from_seed(&seed);
        let statement = Statement::sign(&key, &name.parse().map_err(anyhow::Error::msg)?, facts)?;
        let enrol = match &*site.config {
            "" => Enrol::default(),
            config => Source::parse("site", config.as_bytes())?.config().enrol.clone(),
        };
        Ok(Self { key, statement, enrol })
    }

    pub fn fingerprint(&self) -> String {
        self.statement.fingerprint.to_string()
    }

    pub fn talk<T>(&self, say: impl AsyncFnOnce(Client) -> Result<T, LinkError>) -> Result<T, LinkError> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().expect("a runtime");
        runtime.block_on(async {
            say(Client::connect(&self.enrol.servers[0], self.key.signing(), &self.enrol.server_keys).await?).await
        })
    }

    /// Each `number` has a source address of its own.
    pub async fn connect_as(&self, number: u16) -> Result<Client> {
        let ([high, low], socket, server) = (number.to_be_bytes(), TcpSocket::new_v4()?, &self.enrol.servers[0]);
        socket.bind((Ipv4Addr::new(127, 1, high, low), 0).into())?;
        let stream = socket.connect((Ipv4Addr::LOCALHOST, server.port).into()).await?;
        Ok(Client::over(stream, server, self.key.signing(), &self.enrol.server_keys).await?)
    }

    pub fn announce(&self) -> Result<Standing, LinkError> {
        self.talk(async |mut client| Ok(client.announce(&self.statement).await?.standing))
    }

    /// Announces, does `meanwhile`, and waits on the same connection for less time than the server would hold it.
    pub fn listen(&self, meanwhile: impl FnOnce() -> Result<String>) -> Result<Result<(), LinkError>> {
        self.talk(async |mut client| {
            client.announce(&self.statement).await?;
            if let Err(error) = meanwhile() {
                return Ok(Err(error));
            }
            Ok(timeout(Duration::from_secs(HOLD / 2), client.wait())
                .await
                .context("no news came")
                .map(|news| news.map(drop)))
        })?
    }

    /// Waits for an operator's command, and answers whichever comes with these bytes.
    pub fn answer_once(&self, answer: Vec<u8>) -> Result<()> {
        let answered = self.talk(async |mut client| {
            client.announce(&self.statement).await?;
            let has_come = client.wait().await?.is_some();
            if has_come { client.answer(Ok(answer.into())).await.map(|()| true) } else { Ok(false) }
        });
        answered?.then_some(()).context("no command came")
    }

    /// The keys that the host would pin after a call.
    pub fn trusted(&self) -> Result<Vec<PublicKey>, LinkError> {
        self.talk(async |client| Ok(client.trusted().into()))
    }

    /// Writes its record, and returns the path.
    pub fn file(&self, site: &Site) -> Result<String> {
        site.lab.write(
            &format!("{}.yaml", self.statement.fingerprint.label()),
            Record::from(self.statement.clone()).to_yaml(),
        )
    }

    /// `billet host approve` with its file and further `options`.
    pub fn approval(&self, site: &Site, options: &str) -> Result<Command> {
        let mut command = site.command(&["host", "approve", &self.file(site)?, "--fingerprint", &self.fingerprint()]);
        command.args(words(options));
        Ok(command)
    }

    /// What a host says of its updates while it only runs this release.
    pub fn running(release: &str) -> Result<update::Report> {
        let running = json!({ "release": release, "billet": "0.1.0", "kubernetes": "1.34.0" });
        Ok(serde_json::from_value(json!({ "running": running }))?)
    }

    /// The Node that its kubelet would register.
    pub fn node(&self) -> Value {
        let labels = json!({ FINGERPRINT_LABEL: self.statement.fingerprint.label() });
        json!({ "apiVersion": "v1", "kind": "Node", "metadata": { "name": self.statement.name, "labels": labels } })
    }

    pub fn ask(&self, request: &Request) -> Result<Issued, LinkError> {
        self.talk(async |mut client| client.certificate(&request.message).await)
    }

    pub fn provision(&self) -> Result<RemoteConfig, LinkError> {
        self.talk(async |mut client| client.config(&ConfigReport::default()).await)
    }

    /// Waits until the server's answer is the expected one. It learns of changes through a watch.
    pub fn until(&self, expected: fn(&Standing) -> bool) -> Result<Standing> {
        wait_for("the server to change its answer", 60, || Ok(self.announce().ok().filter(expected)))
    }

    /// Has the host approved from its file, and waits until the server knows.
    pub fn approve(&self, site: &Site) -> Result<()> {
        output(&mut self.approval(site, "")?)?;
        self.until(|standing| matches!(standing, Standing::Approved { .. })).map(drop)
    }

    /// Checks that a request is refused for this cause.
    #[track_caller]
    pub fn refused(&self, request: &Request, cause: &str) {
        match self.ask(request) {
            Err(LinkError::Refused { cause: given, .. }) => assert!(given.contains(cause), "{given:?} lacks {cause:?}"),
            Err(error) => panic!("no answer instead of {cause:?}: {error}"),
            Ok(_) => panic!("a certificate was issued instead of {cause:?}"),
        }
    }
}
