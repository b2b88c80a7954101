//! The image, unpacked into a sparse scratch file and made to suit its target there.

use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use billet_disk::contents::{self, Found, ISO_LABEL};
use billet_disk::esp::{CONFIG, Esp};
use billet_disk::layout::{self, IMAGE_SIZE, MARGIN, Part, Table};
use nix::unistd::{Whence, lseek};

use super::CHUNK;

pub struct Image {
    pub file: File,
    pub size: u64,
    pub is_iso: bool,
}

impl Image {
    pub fn read(path: &Path) -> Result<Self> {
        let piped = path == Path::new("-");
        let attempt = || -> Result<Self> {
            let source: Box<dyn Read> = if piped { Box::new(std::io::stdin()) } else { Box::new(File::open(path)?) };
            let (file, size) = unpack(source)?;
            let is_iso = match contents::examine(&file)? {
                Found::Image => false,
                Found::Iso(label) if label == ISO_LABEL => true,
                Found::Host { .. } => bail!("this is a disk that has been booted; its copies would share one key"),
                _ if size == 0 => bail!("the file is empty"),
                _ => bail!("this is neither billet.img nor billet.iso, raw or packed with gzip, xz or zstd"),
            };
            let whole = if is_iso { layout::find_esp(&file)?.end } else { IMAGE_SIZE };
            ensure!(size >= whole, "it is cut short: it has {size} of {whole} bytes");
            Ok(Self { file, size, is_iso })
        };
        attempt().with_context(|| if piped { "standard input".into() } else { path.display().to_string() })
    }

    pub fn adapt(&mut self, sector: u16, config: Option<&[u8]>) -> Result<()> {
        if Table::read(&self.file)?.sector_size() != u64::from(sector) {
            ensure!(!self.is_iso, "the ISO does not suit sectors of {sector} bytes; flash billet.img instead");
            self.lay_out(sector).context("cannot lay the image out anew")?;
        }
        if let Some(config) = config {
            let esp = Esp::open(&self.file)?;
            esp.write(CONFIG, config).and_then(|()| esp.close()).context("cannot put the config on the ESP")?;
        }
        Ok(())
    }

    /// Both the table and FAT count in sectors. The root stays where it is.
    fn lay_out(&self, sector: u16) -> Result<()> {
        let old = Esp::open(&self.file)?;
        let files = old.paths()?.into_iter().map(|path| Ok((old.read(&path)?, path))).collect::<Result<Vec<_>>>()?;
        old.close()?;
        let mut random = [[0; 16]; 4];
        getrandom::fill(random.as_flattened_mut())?;
        let ([a, b, c, d, ..], mut guids) = (random[3], random.into_iter());
        contents::erase(&self.file)?;
        Table::for_image(&self.file, sector, || guids.next().unwrap_or_default())?.write(&self.file)?;
        let esp = Esp::format(&self.file, sector, u32::from_ne_bytes([a, b, c, d]))?;
        files.iter().try_for_each(|(bytes, path)| esp.write(path, bytes))?;
        Ok(esp.close()?)
    }

    /// What a target must hold, in whole chunks: each partition as far as it is used, with any zeros on the way.
    pub fn needed(&self) -> Vec<Range<u64>> {
        let borders =
            if self.is_iso { vec![0, self.size] } else { vec![0, Part::RootA.start(), Part::RootB.start(), self.size] };
        let used = |Range { start, end }: Range<u64>| {
            let mut last = start;
            while let Ok(data) = lseek(&self.file, last.cast_signed(), Whence::SeekData)
                && data.cast_unsigned() < end
            {
                last = lseek(&self.file, data, Whence::SeekHole).map_or(end, i64::cast_unsigned);
            }
            // One more, for a file that ends in zeros.
            start..if self.is_iso { end } else { end.min((last + MARGIN).next_multiple_of(MARGIN)) }
        };
        borders.windows(2).map(|pair| used(pair[0]..pair[1])).collect()
    }
}

fn unpack(source: impl Read) -> Result<(File, u64)> {
    let mut source = BufReader::with_capacity(1 << 16, source);
    let mut plain: Box<dyn Read + '_> = match source.fill_buf()? {
        [0x1f, 0x8b, ..] => Box::new(flate2::bufread::MultiGzDecoder::new(source)),
        [0xfd, b'7', ..] => Box::new(liblzma::bufread::XzDecoder::new_multi_decoder(source)),
        // pzstd starts with a frame that is to be skipped.
        [0x28, 0xb5, ..] | [0x50, 0x2a, 0x4d, 0x18, ..] => Box::new(zstd::Decoder::with_buffer(source)?),
        _ => Box::new(source),
    };
    let scratch = || format!("cannot unpack it into {}; set TMPDIR", std::env::temp_dir().display());
    let (file, zeros, mut chunk) = (tempfile::tempfile().with_context(scratch)?, vec![0; CHUNK], vec![0; CHUNK]);
    let (mut size, bar) = (0, super::progress("Reading", IMAGE_SIZE));
    loop {
        let mut length = 0;
        while let more @ 1.. = plain.read(&mut chunk[length..]).context("it is damaged or cut short")? {
            length += more;
            if length == CHUNK {
                break;
            }
        }
        if chunk[..length] != zeros[..length] {
            file.write_all_at(&chunk[..length], size).with_context(scratch)?;
        }
        size += length as u64;
        bar.set_position(size);
        if length < CHUNK {
            return Ok(file.set_len(size).map(|()| (file, size))?);
        }
        ensure!(size <= IMAGE_SIZE, "it is larger than any image of Billet; a disk that has been booted is no image");
    }
}
