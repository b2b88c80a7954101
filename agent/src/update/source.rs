//! The places that a release can come from, and downloads from them. None is trusted.
//!
//! Any server may drop a connection while the host is busy with its disk, so each download goes on over a new one.

use anyhow::{Context, Result};
use billet_api::config::{Certificates, Config, Endpoint, Mirror};
use billet_api::identity::PublicKey;
use billet_api::release::update::Wanted;
use billet_disk::chunks::{self, Chunk};
use billet_wire::web::{self, Download, Span};
use billet_wire::{Client, LinkError};

use crate::model::config::EffectiveConfig;
use crate::model::signer::Signer;

/// How many tries in a row may break without bringing anything. The first may have met a connection that was closed.
const TRIES: u32 = 3;
/// So much is read at a time of what is not needed.
const SKIP: u64 = 1 << 18;

pub enum Source {
    Web { url: Mirror, authorities: Option<Certificates> },
    Server { address: Endpoint, signer: Signer, pinned: Vec<PublicKey>, client: Option<Box<Client>> },
}

/// In the order in which they are tried.
pub fn all(effective: &EffectiveConfig, signer: &Signer, wanted: &Wanted) -> Vec<Source> {
    let mirrors = effective.config.update.mirrors.clone();
    let trust = effective.trusted_servers();
    let web = |url| Source::Web { url, authorities: authorities(&effective.config) };
    let server =
        |address| Source::Server { address, signer: signer.clone(), pinned: trust.server_keys.clone(), client: None };
    let servers = if wanted.url.is_none() { trust.servers.clone() } else { Vec::new() };
    mirrors.into_iter().chain(wanted.url.clone()).map(web).chain(servers.into_iter().map(server)).collect()
}

/// The public ones, and the site's.
pub fn authorities(config: &Config) -> Option<Certificates> {
    let bundle = std::fs::read_to_string("/etc/ssl/certs/ca-certificates.crt").ok();
    let public = bundle.and_then(|text| text.parse::<Certificates>().ok());
    Certificates::join(&[public.as_ref(), config.trust.ca.as_ref()], &[])
}

impl Source {
    pub fn name(&self) -> String {
        match self {
            Self::Web { url, .. } => url.to_string(),
            Self::Server { address, .. } => address.to_string(),
        }
    }

    async fn open(&mut self, path: &str, span: Span) -> Result<Download, LinkError> {
        match self {
            Self::Web { url, authorities } => {
                web::get(&format!("{}/{path}", url.to_string().trim_end_matches('/')), span, authorities.as_ref()).await
            }
            Self::Server { client: Some(client), .. } => client.file(path, span).await,
            Self::Server { address, signer, pinned, client } => {
                client.insert(signer.connect(address, pinned).await?.into()).file(path, span).await
            }
        }
    }

    /// Counts a failure, and passes it on unless a new connection is worth a try.
    fn recover(&mut self, error: anyhow::Error, failures: &mut u32) -> Result<()> {
        *failures += 1;
        if *failures >= TRIES || !matches!(error.downcast_ref(), Some(LinkError::Unreachable(_))) {
            return Err(error);
        }
        if let Self::Server { client, .. } = self {
            *client = None;
        }
        Ok(())
    }

    /// To just past `limit`.
    pub async fn read(&mut self, path: &str, limit: usize) -> Result<Vec<u8>> {
        let mut failures = 0;
        loop {
            match async { self.open(path, web::WHOLE).await?.take(limit + 1).await }.await {
                Ok(bytes) => return Ok(bytes),
                Err(error) => self.recover(error.into(), &mut failures).with_context(|| path.to_owned())?,
            }
        }
    }

    /// Hands each of the `missing` chunks of a file to `put`, and then takes it off the list.
    pub async fn fetch(
        &mut self,
        path: &str,
        missing: &mut Vec<Chunk>,
        mut put: impl AsyncFnMut(Chunk, Vec<u8>) -> Result<()>,
    ) -> Result<()> {
        let mut failures = 0;
        while let Some(run) = chunks::first_run(missing) {
            let before = missing.len();
            let outcome = self.fetch_run(path, run.start, run.end, missing, &mut put).await;
            if missing.len() < before {
                failures = 0;
            }
            if let Err(error) = outcome {
                self.recover(error, &mut failures)?;
            }
        }
        Ok(())
    }

    async fn fetch_run(
        &mut self,
        path: &str,
        start: u64,
        end: u64,
        missing: &mut Vec<Chunk>,
        put: &mut impl AsyncFnMut(Chunk, Vec<u8>) -> Result<()>,
    ) -> Result<()> {
        let mut download = self.open(path, (start, Some(end))).await?;
        // A server that knows no ranges is read once, for all that is missing.
        while let Some(&chunk) = missing.first()
            && (download.is_whole || chunk.offset < end)
        {
            while download.position < chunk.offset {
                let gap = usize::try_from((chunk.offset - download.position).min(SKIP))?;
                take_exactly(&mut download, gap).await?;
            }
            put(chunk, take_exactly(&mut download, chunk.length).await?).await?;
            missing.remove(0);
        }
        Ok(())
    }
}

/// An answer that states no length just ends when its connection is dropped.
async fn take_exactly(download: &mut Download, length: usize) -> Result<Vec<u8>, LinkError> {
    let bytes = download.take(length).await?;
    if bytes.len() < length {
        return Err(LinkError::Unreachable("it is cut short".into()));
    }
    Ok(bytes)
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use billet_api::identity::SecretKey;
    use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
    use tokio::net::TcpListener;
    use tokio_rustls::TlsAcceptor;

    use super::*;

    /// How a server treats each connection: it answers once, and closes it.
    #[derive(Debug, Clone, Copy)]
    struct Habit {
        is_billet_serve: bool,
        states_length: bool,
        knows_ranges: bool,
        /// It sends no more of a body than this.
        most: usize,
    }

    const SOUND: Habit = Habit { is_billet_serve: true, states_length: true, knows_ranges: true, most: usize::MAX };

    fn file() -> Vec<u8> {
        let mut bytes = vec![0; 600_000];
        fastrand::Rng::with_seed(4).fill(&mut bytes);
        bytes
    }

    fn all_chunks() -> Vec<Chunk> {
        chunks::parse(&chunks::index(&file()[..]).unwrap(), 600_000).unwrap()
    }

    async fn answer(mut stream: impl AsyncRead + AsyncWrite + Unpin, file: &[u8], habit: Habit) -> std::io::Result<()> {
        let mut request = String::new();
        while !request.ends_with("\r\n\r\n") {
            request.push(stream.read_u8().await?.into());
        }
        let range = request.lines().find_map(|line| line.strip_prefix("range: bytes=")?.split_once('-'));
        let (status, body) = match range {
            Some((first, last)) if habit.knows_ranges => (206, &file[first.parse().unwrap()..=last.parse().unwrap()]),
            _ => (200, file),
        };
        let length = if habit.states_length { format!("content-length: {}\r\n", body.len()) } else { String::new() };
        stream.write_all(format!("HTTP/1.1 {status} OK\r\n{length}\r\n").as_bytes()).await?;
        stream.write_all(&body[..body.len().min(habit.most)]).await?;
        stream.shutdown().await
    }

    async fn serve(habit: Habit) -> Source {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        let key = SecretKey::for_server(&[1; 32]);
        let tls = TlsAcceptor::from(Arc::new(billet_wire::tls::server(&key).unwrap()));
        tokio::spawn(async move {
            let file = file();
            while let Ok((stream, _)) = listener.accept().await {
                let _ = match habit.is_billet_serve {
                    true => answer(tls.accept(stream).await.unwrap(), &file, habit).await,
                    false => answer(stream, &file, habit).await,
                };
            }
        });
        if !habit.is_billet_serve {
            return Source::Web { url: format!("http://{address}").parse().unwrap(), authorities: None };
        }
        let address = format!("https://{address}").parse().unwrap();
        Source::Server {
            address,
            pinned: vec![key.public()],
            signer: Signer::new(billet_api::identity::HostKey::from_seed(&[1; 32])),
            client: None,
        }
    }

    /// Returns the chunks that came, each checked.
    async fn fetch(source: &mut Source, missing: &mut Vec<Chunk>) -> (Vec<Chunk>, Result<()>) {
        let mut came = Vec::new();
        let put = async |chunk: Chunk, bytes: Vec<u8>| {
            assert!(chunk.is(&bytes));
            came.push(chunk);
            Ok(())
        };
        let outcome = source.fetch("a", missing, put).await;
        (came, outcome)
    }

    #[tokio::test]
    async fn a_connection_that_was_closed_during_the_scan_is_opened_anew() {
        let mut source = serve(SOUND).await;
        assert!(source.read("index", 1 << 20).await.unwrap() == file());
        assert!(source.read("index", 1 << 20).await.unwrap() == file());
        let wanted: Vec<Chunk> = all_chunks().into_iter().step_by(2).collect();
        let (came, outcome) = fetch(&mut source, &mut wanted.clone()).await;
        assert_eq!((came, outcome.unwrap()), (wanted, ()));
    }

    #[tokio::test]
    async fn a_download_that_keeps_breaking_off_goes_on_where_it_stopped() {
        let cut = Habit { most: 140_000, ..SOUND };
        let web = Habit { is_billet_serve: false, ..cut };
        let plain = Habit { knows_ranges: false, most: usize::MAX, ..web };
        for habit in [cut, web, Habit { states_length: false, ..web }, plain] {
            let mut wanted = all_chunks();
            wanted.remove(1);
            let (came, outcome) = fetch(&mut serve(habit).await, &mut wanted.clone()).await;
            assert_eq!((came, outcome.unwrap()), (wanted, ()), "{habit:?}");
        }
    }

    #[tokio::test]
    async fn a_source_that_brings_no_more_is_given_up_and_the_next_gets_only_the_rest() {
        let mut missing = all_chunks();
        let mut stuck = serve(Habit { is_billet_serve: false, knows_ranges: false, most: 300_000, ..SOUND }).await;
        let (first, outcome) = fetch(&mut stuck, &mut missing).await;
        assert!(outcome.is_err() && !first.is_empty());
        let (rest, outcome) = fetch(&mut serve(SOUND).await, &mut missing).await;
        assert_eq!(([first, rest].concat(), outcome.unwrap()), (all_chunks(), ()));
    }
}
