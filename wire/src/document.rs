//! What a read-only HTTP server sends.

use std::io::{self, Read};
use std::pin::Pin;
use std::task::Poll;

use hyper::body::{Body, Bytes, Frame, SizeHint};

const CHUNK: u64 = 64 * 1024;

/// A body that is read as it is sent, so that a large one takes no memory.
pub struct Document {
    pub media_type: String,
    pub size: u64,
    pub reader: Box<dyn Read + Send>,
}

impl Document {
    pub fn new(media_type: &str, bytes: Vec<u8>) -> Self {
        Self { media_type: media_type.into(), size: bytes.len() as u64, reader: Box::new(io::Cursor::new(bytes)) }
    }
}

impl Body for Document {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(mut self: Pin<&mut Self>, _: &mut std::task::Context<'_>) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        let mut chunk = vec![0; usize::try_from(self.size.min(CHUNK)).unwrap_or(0)];
        self.size -= chunk.len() as u64;
        Poll::Ready((!chunk.is_empty()).then(|| self.reader.read_exact(&mut chunk).map(|()| Frame::data(chunk.into()))))
    }

    /// With a stated length, a reader that stops at the last byte has read the whole answer, and keeps its connection.
    fn size_hint(&self) -> SizeHint {
        SizeHint::with_exact(self.size)
    }
}
