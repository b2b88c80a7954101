//! The TFTP side, which only reads.

use std::collections::BTreeMap;
use std::io::{Read, Sink};
use std::net::{IpAddr, SocketAddr};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use async_tftp::packet::Error;
use async_tftp::server::{Handler, TftpServerBuilder};
use futures_util::io::AllowStdIo;
use socket2::{Socket, Type};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::task::{AbortHandle, JoinSet};

use super::folder::Transfer;
use super::{Site, bind, links, listen};

/// What fits in one Ethernet frame on IPv6 too. Firmware handles fragments badly.
const MAX_BLOCK: u16 = 1428;
const MAX_WINDOW: u16 = 16;
const MAX_TRANSFERS: usize = 4096;
/// How often this machine's addresses are looked at.
const RESCAN: Duration = Duration::from_secs(1);

#[derive(Clone)]
struct Files {
    site: Arc<Site>,
    places: Arc<Semaphore>,
}

struct Counted {
    transfer: Transfer,
    _place: OwnedSemaphorePermit,
}

impl Read for Counted {
    fn read(&mut self, bytes: &mut [u8]) -> std::io::Result<usize> {
        self.transfer.read(bytes)
    }
}

impl Handler for Files {
    type Reader = AllowStdIo<Counted>;
    type Writer = AllowStdIo<Sink>;

    async fn read_req_open(&mut self, from: &SocketAddr, path: &Path) -> Result<(Self::Reader, Option<u64>), Error> {
        let place = self.places.clone().try_acquire_owned().map_err(|_| Error::Msg("the server is busy".into()))?;
        let transfer =
            Transfer::open(&self.site, &path.to_string_lossy(), from.ip()).map_err(|_| Error::FileNotFound)?;
        let size = transfer.size;
        Ok((AllowStdIo::new(Counted { transfer, _place: place }), Some(size)))
    }

    async fn write_req_open(&mut self, _: &SocketAddr, _: &Path, _: Option<u64>) -> Result<Self::Writer, Error> {
        Err(Error::PermissionDenied)
    }
}

/// Firmware takes an answer only from the address that it asked, and a server answers from the one that it is bound
/// to. So each address has its own, and one on the wildcard takes what is left.
pub struct Servers {
    port: u16,
    device: Option<String>,
    files: Files,
    tasks: JoinSet<Result<()>>,
    by_address: BTreeMap<IpAddr, AbortHandle>,
}

impl Servers {
    pub fn start(port: u16, device: Option<&str>, site: &Arc<Site>) -> Result<Self> {
        // The port is shared only once it is ours, so that another program that has it is still noticed.
        let wildcard = listen(Type::DGRAM, port, device)?;
        wildcard.set_reuse_address(true)?;
        let files = Files { site: site.clone(), places: Arc::new(Semaphore::new(MAX_TRANSFERS)) };
        let mut tasks = JoinSet::new();
        tasks.spawn(serve(wildcard, files.clone()));
        let mut servers = Self { port, device: device.map(String::from), files, tasks, by_address: BTreeMap::new() };
        servers.follow_addresses()?;
        Ok(servers)
    }

    fn follow_addresses(&mut self) -> Result<()> {
        let addresses = links::own_addresses()?;
        for (_, task) in self.by_address.extract_if(.., |address, _| !addresses.contains(address)) {
            task.abort();
        }
        for address in addresses {
            if self.by_address.contains_key(&address) {
                continue;
            }
            // An address that has just gone cannot be bound. Any other is tried again, and has the wildcard meanwhile.
            if let Ok(socket) = bind(Type::DGRAM, (address, self.port).into(), self.device.as_deref(), true) {
                self.by_address.insert(address, self.tasks.spawn(serve(socket, self.files.clone())));
            }
        }
        Ok(())
    }

    pub async fn run(mut self) -> Result<()> {
        loop {
            match tokio::time::timeout(RESCAN, self.tasks.join_next()).await {
                Ok(Some(Err(error))) if error.is_cancelled() => {}
                Ok(ended) => return ended.context("TFTP has no socket")??,
                // With no file descriptor to spare, the addresses stay as they are.
                Err(_) => drop(self.follow_addresses()),
            }
        }
    }
}

async fn serve(socket: Socket, files: Files) -> Result<()> {
    let server = TftpServerBuilder::with_handler(files).std_socket(socket.into())?;
    let server = server.block_size_limit(MAX_BLOCK).window_size_limit(MAX_WINDOW);
    let server = server.timeout(Duration::from_secs(1)).ignore_client_timeout().max_send_retries(15);
    server.build().await?.serve().await.context("TFTP")
}
