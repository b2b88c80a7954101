//! `billet flash`

mod image;
mod target;

use std::fs::File;
use std::io::{BufRead, BufReader, IsTerminal, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use billet_api::config::{Image as Additions, Source};
use billet_api::text;
use billet_disk::layout::MARGIN;
use billet_files::note;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use indicatif::{ProgressBar, ProgressStyle};

use self::image::Image;
use self::target::Target;
use crate::io;

/// The unit of reading, writing and skipping.
const CHUNK: usize = 1 << 20;

#[derive(clap::Args)]
pub struct Args {
    /// billet.img or billet.iso, raw or packed with gzip, xz or zstd (`-` reads standard input)
    image: PathBuf,
    /// A whole disk, such as /dev/sdb, or a file
    target: PathBuf,
    /// Site config to put on the ESP
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Do not ask before erasing the target
    #[arg(short, long)]
    yes: bool,
    /// The logical sector size to lay out for [default: the device's, or 512 for a file]
    #[arg(long, value_name = "BYTES", value_parser = PossibleValuesParser::new(["512", "4096"]).try_map(|size| size.parse::<u16>()))]
    sector_size: Option<u16>,
}

pub fn run(args: Args) -> Result<()> {
    let piped = io::uses_standard_input(args.config.iter().chain([&args.image]))?;
    let config = args.config.as_deref().map(site_config).transpose()?;
    let name = args.target.display().to_string();
    // All that can be refused is refused before the first write.
    let target = Target::open(&args.target, &args.image).with_context(|| name.clone())?;
    let mut image = Image::read(&args.image)?;
    let sector = args.sector_size.or(target.sector_size).unwrap_or(512);
    ensure!(target.sector_size.is_none_or(|own| own == sector), "{name} does not have sectors of {sector} bytes");
    target.check_size(&image).with_context(|| name.clone())?;
    image.adapt(sector, config.as_deref())?;
    if let Some(description) = target.describe()? {
        note!("{}", text::plain(&format!("{name}: {description}")));
        ensure!(args.yes || is_agreed(piped)?, "{name} is left as it was; answer yes, or give --yes");
    }

    let (file, ranges) = (target.into_file(image.size).with_context(|| name.clone())?, image.needed());
    let total: u64 = ranges.iter().map(|range| range.end - range.start).sum();
    write(&image, &ranges, &file, progress("Writing", total)).with_context(|| format!("cannot write {name}"))?;
    verify(&image, &ranges, &file, progress("Reading back", total)).with_context(|| name.clone())?;
    let with = if config.is_some() { ", with the site config," } else { "" };
    say!("Wrote {:.1} MB{with} to {}, and verified it", total as f64 / 1e6, text::plain(&name));
    Ok(())
}

/// It may leave keys to the config that is built in.
fn site_config(path: &Path) -> Result<Vec<u8>> {
    let (name, bytes) = io::read(path)?;
    let source = Source::parse_part(&name, &bytes)?;
    Source::check_strictly(&[(&name, &source)], None)?;
    let mut warnings = source.config().warnings();
    warnings.extend(
        (source.config().image != Additions::default()).then(|| "[image] counts only in `billet image`".into()),
    );
    warnings.iter().for_each(|warning| io::remark("warning", &format!("{name}: {warning}")));
    Ok(bytes)
}

fn is_agreed(input_is_used: bool) -> Result<bool> {
    let input: Box<dyn BufRead> = match File::open("/dev/tty") {
        Ok(terminal) if input_is_used => Box::new(BufReader::new(terminal)),
        _ => Box::new(std::io::stdin().lock()),
    };
    write!(std::io::stderr(), "Erase it? [y/N] ")?;
    let mut answer = String::new();
    std::io::Read::take(input, 64).read_line(&mut answer)?;
    if !std::io::stdin().is_terminal() {
        note!("");
    }
    Ok(["y", "yes"].contains(&answer.trim().to_lowercase().as_str()))
}

/// A bar on a terminal, and one line anywhere else.
fn progress(title: &'static str, total: u64) -> ProgressBar {
    if !std::io::stderr().is_terminal() {
        note!("{title}");
    }
    let style = ProgressStyle::with_template("{msg:12} {wide_bar} {decimal_bytes}/{decimal_total_bytes}");
    ProgressBar::new(total).with_style(style.expect("the template is valid")).with_message(title)
}

/// Calls `work` with each piece of the image within the ranges, the first MiB last.
fn each_chunk(image: &Image, ranges: &[Range<u64>], mut work: impl FnMut(&[u8], u64) -> Result<()>) -> Result<()> {
    let mut offsets: Vec<u64> = ranges.iter().flat_map(|range| range.clone().step_by(CHUNK)).collect();
    offsets.rotate_left(1);
    let mut buffer = vec![0; CHUNK];
    offsets.into_iter().try_for_each(|offset| {
        let chunk = &mut buffer[..usize::try_from(image.size - offset).map_or(CHUNK, |left| left.min(CHUNK))];
        image.file.read_exact_at(chunk, offset)?;
        work(chunk, offset)
    })
}

/// The table goes first and comes back last, so that a flash that is cut short leaves nothing that would half boot.
fn write(image: &Image, ranges: &[Range<u64>], target: &File, bar: ProgressBar) -> Result<()> {
    billet_disk::contents::erase(target)?;
    let mut unsynced = 0;
    each_chunk(image, ranges, |chunk, offset| {
        // Syncing on the way also keeps the bar true to a slow stick.
        if offset == 0 || unsynced >= 32 * MARGIN {
            unsynced = target.sync_data().map(|()| 0)?;
        }
        unsynced += chunk.len() as u64;
        bar.inc(chunk.len() as u64);
        Ok(target.write_all_at(chunk, offset)?)
    })?;
    Ok(target.sync_all()?)
}

fn verify(image: &Image, ranges: &[Range<u64>], target: &File, bar: ProgressBar) -> Result<()> {
    // Otherwise this would read the kernel's cache, and not the disk.
    #[cfg(target_os = "linux")]
    nix::fcntl::posix_fadvise(target, 0, 0, nix::fcntl::PosixFadviseAdvice::POSIX_FADV_DONTNEED)?;
    let mut back = Vec::new();
    each_chunk(image, ranges, |chunk, offset| {
        back.resize(chunk.len(), 0);
        target.read_exact_at(&mut back, offset).context("cannot read it back")?;
        ensure!(back == chunk, "it gives back other bytes than were written, at {} MiB; replace it", offset >> 20);
        bar.inc(chunk.len() as u64);
        Ok(())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_byte_that_the_target_lost_is_found() {
        let (file, target) = (tempfile::tempfile().unwrap(), tempfile::tempfile().unwrap());
        file.write_all_at(&[7; 3 * CHUNK], 0).unwrap();
        target.set_len(4 * MARGIN).unwrap();
        let image = Image { file, size: 3 * MARGIN, is_iso: true };
        let check = || verify(&image, &image.needed(), &target, ProgressBar::hidden());
        write(&image, &image.needed(), &target, ProgressBar::hidden()).unwrap();
        check().unwrap();
        target.write_all_at(&[6], 2 * MARGIN + 5).unwrap();
        assert!(check().unwrap_err().to_string().contains("other bytes than were written, at 2 MiB"));
    }
}
