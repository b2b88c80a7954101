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
    reader: Box<dyn Read + Send>,
    /// The last chunk, which is filled again once it has been sent. musl gives a freed one back to the kernel, so that a
    /// new one would cost a fault for every page.
    last: Bytes,
}

impl Document {
    pub fn new(media_type: &str, bytes: Vec<u8>) -> Self {
        Self::from_reader(media_type, bytes.len() as u64, io::Cursor::new(bytes))
    }

    pub fn from_reader(media_type: &str, size: u64, reader: impl Read + Send + 'static) -> Self {
        Self { media_type: media_type.into(), size, reader: Box::new(reader), last: Bytes::new() }
    }
}

impl Body for Document {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(mut self: Pin<&mut Self>, _: &mut std::task::Context<'_>) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        if self.size == 0 {
            return Poll::Ready(None);
        }
        let mut chunk = std::mem::take(&mut self.last).try_into_mut().unwrap_or_default();
        chunk.resize(usize::try_from(self.size.min(CHUNK)).unwrap_or(0), 0);
        self.size -= chunk.len() as u64;
        self.reader.read_exact(&mut chunk)?;
        self.last = chunk.freeze();
        Poll::Ready(Some(Ok(Frame::data(self.last.clone()))))
    }

    /// With a stated length, a reader that stops at the last byte has read the whole answer, and keeps its connection.
    fn size_hint(&self) -> SizeHint {
        SizeHint::with_exact(self.size)
    }
}

#[cfg(test)]
mod tests {
    use std::task::{Context, Waker};

    use super::*;

    fn next(document: &mut Document) -> Option<io::Result<Bytes>> {
        let Poll::Ready(frame) = Pin::new(document).poll_frame(&mut Context::from_waker(Waker::noop())) else {
            panic!()
        };
        frame.map(|frame| frame.map(|frame| frame.into_data().unwrap()))
    }

    #[test]
    fn a_chunk_is_filled_again_only_once_it_has_been_sent() {
        let full = usize::try_from(CHUNK).unwrap();
        let mut document = Document::new("", [vec![1; full], vec![2; full], vec![3; 5]].concat());
        let [waiting, sent] = [(); 2].map(|()| next(&mut document).unwrap().unwrap());
        assert!(waiting == vec![1; full] && sent == vec![2; full]);
        let place = sent.as_ptr();
        drop(sent);
        let last = next(&mut document).unwrap().unwrap();
        assert_eq!((last.as_ptr(), &last[..]), (place, &[3; 5][..]));
        assert!(next(&mut document).is_none());
    }

    #[test]
    fn a_file_that_has_shrunk_fails_the_body() {
        assert!(next(&mut Document::from_reader("", 5, &b"1234"[..])).unwrap().is_err());
    }
}
