//! A machine that is switched on, with its serial console and its buttons.

use std::cell::Cell;
use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixStream};
use std::process::Command;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};

use super::container::{CONTAINER_STARTS, POWER_BUTTON, RESET_BUTTON};
use crate::lab::PANIC_NOTE;
use crate::{Lab, Process, network, wait_for};

/// A line of the serial console, and when it arrived.
#[derive(Clone)]
pub struct Line {
    pub at: Instant,
    pub text: String,
}

/// A running machine, under QEMU or as a container. Dropping it cuts its power.
pub struct Vm {
    process: Process,
    _tpm: Option<Process>,
    name: String,
    is_container: bool,
    lines: Arc<Mutex<Vec<Line>>>,
    mark: Cell<usize>,
    pub started: Instant,
}

impl Vm {
    /// The output of `command` is the console.
    pub(super) fn spawn(
        lab: &Lab,
        name: String,
        mut command: Command,
        tpm: Option<Process>,
        is_container: bool,
    ) -> Result<Self> {
        let ((reader, writer), started) = (std::io::pipe()?, Instant::now());
        command.current_dir(lab.path(""));
        let process = Process::spawn(command, &lab.path(&format!("{name}-errors.log")), Some(writer.into()))?;
        let mut log = File::options().create(true).append(true).open(lab.path(&format!("{name}-console.log")))?;
        let lines: Arc<Mutex<Vec<Line>>> = Arc::default();
        let (shared, shown_name) = (lines.clone(), name.clone());
        let panic_note = lab.path(PANIC_NOTE);
        std::thread::spawn(move || {
            for bytes in BufReader::new(reader).split(b'\n').map_while(Result::ok) {
                let line =
                    Line { at: Instant::now(), text: String::from_utf8_lossy(&bytes).replace(char::is_control, "") };
                let _ = writeln!(log, "{:7.2} {}", (line.at - started).as_secs_f32(), line.text);
                // The machine reboots and its scenario may still pass, so this would go unseen.
                if ["Oops: ", "Kernel panic"].iter().any(|sign| line.text.contains(sign)) && !panic_note.exists() {
                    let _ = fs::write(&panic_note, format!("the console of {shown_name} says: {}", line.text));
                }
                shared.lock().unwrap_or_else(PoisonError::into_inner).push(line);
            }
        });
        Ok(Self { process, _tpm: tpm, name, is_container, lines, mark: Cell::new(0), started })
    }

    /// How often the console has shown the start of a boot.
    pub fn boots(&self) -> usize {
        let start = if self.is_container { CONTAINER_STARTS } else { "BdsDxe: starting" };
        self.console().iter().filter(|line| line.text.contains(start)).count()
    }

    /// The console since the start, or since [`Vm::forget`].
    pub fn console(&self) -> Vec<Line> {
        self.lines.lock().unwrap_or_else(PoisonError::into_inner)[self.mark.get()..].into()
    }

    /// Leaves what the console has shown so far out of later searches.
    pub fn forget(&self) {
        self.mark.set(self.mark.get() + self.console().len());
    }

    /// Whether that has left out a line with just this text.
    pub fn has_forgotten(&self, text: &str) -> bool {
        self.lines.lock().unwrap_or_else(PoisonError::into_inner)[..self.mark.get()]
            .iter()
            .any(|line| line.text == text)
    }

    pub fn find(&self, text: &str) -> Option<Line> {
        self.console().into_iter().find(|line| line.text.contains(text))
    }

    /// Waits for a line that contains `text`.
    pub fn expect(&self, text: &str) -> Result<Line> {
        let found = wait_for(&format!("{text:?} on the console of {}", self.name), 300, || match self.find(text) {
            None => self.process.check().map(|()| None),
            found => Ok(found),
        });
        found.map_err(|error| {
            let console = self.console();
            let tail = console[console.len().saturating_sub(12)..].iter().map(|line| format!("\n    {}", line.text));
            anyhow::anyhow!("{error:#}; its last lines:{}", tail.collect::<String>())
        })
    }

    /// The reset button: nothing is flushed.
    pub fn reset(&self) -> Result<()> {
        if self.is_container {
            self.process.signal(RESET_BUTTON)?;
        } else {
            self.qmp("system_reset", json!({}))?;
        }
        self.forget();
        Ok(())
    }

    /// Plugs a NIC's cable in, or pulls it.
    pub fn cable(&self, nic: usize, plugged_in: bool) -> Result<()> {
        if self.is_container {
            let state = if plugged_in { "up" } else { "down" };
            return network::ip(&format!("link set {}n{nic} {state}", self.name)).map(drop);
        }
        self.qmp("set_link", json!({ "name": format!("nic{nic}"), "up": plugged_in }))
    }

    /// Presses the power button, and waits for the machine to switch itself off.
    pub fn power_off(&self) -> Result<()> {
        self.press_power_button().and_then(|()| self.until_off())
    }

    pub fn press_power_button(&self) -> Result<()> {
        if self.is_container { self.process.signal(POWER_BUTTON) } else { self.qmp("system_powerdown", json!({})) }
    }

    pub fn until_off(&self) -> Result<()> {
        wait_for(&format!("{} to power off", self.name), 240, || Ok((!self.process.is_running()).then_some(())))
    }

    /// Fails if the machine has switched itself off, or could not start.
    pub fn check(&self) -> Result<()> {
        self.process.check()
    }

    pub fn qmp(&self, command: &str, arguments: Value) -> Result<()> {
        ensure!(!self.is_container, "{command} needs a VM");
        let address = SocketAddr::from_abstract_name(&self.name)?;
        let mut socket =
            wait_for("QEMU's monitor", 60, || self.process.check().map(|()| UnixStream::connect_addr(&address).ok()))?;
        socket.set_read_timeout(Some(Duration::from_secs(60)))?;
        let mut lines = BufReader::new(socket.try_clone()?).lines();
        for request in [json!({ "execute": "qmp_capabilities" }), json!({ "execute": command, "arguments": arguments })]
        {
            socket.write_all(format!("{request}\n").as_bytes())?;
            // The greeting and events come between the answers.
            loop {
                let answer: Value = serde_json::from_str(&lines.next().context("QEMU closed its monitor")??)?;
                if let Some(error) = answer.get("error") {
                    bail!("QEMU refused {command}: {}", error["desc"]);
                } else if answer.get("return").is_some() {
                    break;
                }
            }
        }
        Ok(())
    }
}
