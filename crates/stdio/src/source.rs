//! Looks at what a file, a pipe or a socket holds without taking it from other readers.

use std::io;
use std::os::fd::{AsFd, OwnedFd};

use bytes::Bytes;
use rustix::buffer::spare_capacity;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{FileType, OFlags, SeekFrom};
use rustix::io::retry_on_intr;
use rustix::net::RecvFlags;
use rustix::pipe::{PipeFlags, SpliceFlags};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

const CHUNK_BYTES: usize = allot_api::proto::STEP_CHUNK_BYTES;

/// The descriptor is shared with the shell, so it is never made non-blocking. Each call avoids blocking in
/// its own way.
pub(crate) enum Source {
    /// Anything that can seek.
    File(OwnedFd),
    /// `tee(2)` copies the start of the pipe into a pipe of our own.
    Pipe {
        fd: AsyncFd<OwnedFd>,
        copy_reader: OwnedFd,
        copy_writer: OwnedFd,
    },
    Socket(AsyncFd<OwnedFd>),
}

impl Source {
    /// Returns `None` for a terminal, and for anything that cannot give a byte: /dev/null, a file or a pipe
    /// that is at its end, a directory, or a descriptor that is not open for reading.
    pub fn open(fd: impl AsFd) -> io::Result<Option<Self>> {
        let fd = fd.as_fd();
        if rustix::termios::isatty(fd) || rustix::fs::fcntl_getfl(fd)? & OFlags::RWMODE == OFlags::WRONLY {
            return Ok(None);
        }
        let kind = FileType::from_raw_mode(rustix::fs::fstat(fd)?.st_mode);
        let fd = fd.try_clone_to_owned()?;
        let source = match kind {
            FileType::Directory => return Ok(None),
            FileType::Fifo => {
                let (copy_reader, copy_writer) = rustix::pipe::pipe_with(PipeFlags::CLOEXEC)?;
                Self::Pipe { fd: watch(fd)?, copy_reader, copy_writer }
            }
            FileType::Socket => Self::Socket(watch(fd)?),
            _ => Self::File(fd),
        };
        match source.try_peek(1) {
            Ok(first) => Ok((!first.is_empty()).then_some(source)),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(Some(source)),
            // inetd and systemd give a service its listening socket as its input.
            Err(_) if kind == FileType::Socket => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// Waits for the next bytes, and leaves them where they are. They are empty at the end of the input.
    pub async fn peek(&self) -> io::Result<Bytes> {
        let (Self::Pipe { fd, .. } | Self::Socket(fd)) = self else { return self.try_peek(CHUNK_BYTES) };
        match self.try_peek(CHUNK_BYTES) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                fd.async_io(Interest::READABLE, |_| self.try_peek(CHUNK_BYTES)).await
            }
            peeked => peeked,
        }
    }

    fn try_peek(&self, most: usize) -> io::Result<Bytes> {
        let mut bytes = Vec::with_capacity(most);
        match self {
            Self::File(fd) => {
                let offset = rustix::fs::tell(fd)?;
                retry_on_intr(|| rustix::io::pread(fd, spare_capacity(&mut bytes), offset))?;
            }
            Self::Pipe { fd, copy_reader, copy_writer } => {
                if retry_on_intr(|| rustix::pipe::tee(fd, copy_writer, most, SpliceFlags::NONBLOCK))? > 0 {
                    retry_on_intr(|| rustix::io::read(copy_reader, spare_capacity(&mut bytes)))?;
                }
            }
            Self::Socket(fd) => {
                let flags = RecvFlags::PEEK | RecvFlags::DONTWAIT;
                retry_on_intr(|| rustix::net::recv(fd, spare_capacity(&mut bytes), flags))?;
            }
        }
        // A short chunk may wait in a queue, where it must not keep the whole buffer.
        bytes.shrink_to_fit();
        Ok(bytes.into())
    }

    /// Lets a pipe's writer fill a whole chunk while the last one is being sent.
    pub fn enlarge(&self) {
        let Self::Pipe { fd, copy_writer, .. } = self else { return };
        for pipe in [fd.get_ref(), copy_writer] {
            if rustix::pipe::fcntl_getpipe_size(pipe).is_ok_and(|size| size < CHUNK_BYTES) {
                // If the system's limit refuses this, the chunks are only smaller.
                let _ = rustix::pipe::fcntl_setpipe_size(pipe, CHUNK_BYTES);
            }
        }
    }

    /// Takes away the first `count` bytes, which [`Self::peek`] has returned.
    pub fn skip(&self, mut count: usize) -> io::Result<()> {
        let fd = match self {
            Self::File(fd) => return Ok(rustix::fs::seek(fd, SeekFrom::Current(count as i64)).map(drop)?),
            Self::Pipe { fd, .. } | Self::Socket(fd) => fd.get_ref(),
        };
        let mut buffer = vec![0; count];
        // If another process has taken the bytes meanwhile, a read would block.
        while count > 0 && is_readable(fd)? {
            match retry_on_intr(|| rustix::io::read(fd, &mut buffer[..count]))? {
                0 => break,
                read => count -= read,
            }
        }
        Ok(())
    }
}

#[allow(unsafe_code)]
pub(crate) fn watch(fd: OwnedFd) -> io::Result<AsyncFd<OwnedFd>> {
    // SAFETY: The `AsyncFd` owns the descriptor, and nothing closes or replaces it before the drop.
    Ok(unsafe { AsyncFd::register_with_interest(fd, Interest::READABLE) }?)
}

/// Whether a read would return at once.
pub(crate) fn is_readable(fd: &OwnedFd) -> io::Result<bool> {
    Ok(retry_on_intr(|| poll(&mut [PollFd::new(fd, PollFlags::IN)], Some(&Timespec::default())))? > 0)
}

#[cfg(test)]
mod tests {
    use std::fs::File;
    use std::io::{Read, Seek, Write};
    use std::os::unix::net::UnixStream;

    use super::*;

    async fn check(mut input: impl AsFd + Read) {
        let source = Source::open(&input).unwrap().unwrap();
        assert_eq!(source.peek().await.unwrap(), "one two");
        assert_eq!(source.peek().await.unwrap(), "one two");
        source.skip(4).unwrap();
        assert_eq!(source.peek().await.unwrap(), "two");
        let mut rest = String::new();
        input.read_to_string(&mut rest).unwrap();
        assert_eq!(rest, "two");
        assert_eq!(source.peek().await.unwrap(), "");
        assert!(Source::open(&input).unwrap().is_none());
    }

    #[tokio::test]
    async fn only_what_is_skipped_is_taken_from_other_readers() {
        let mut file = tempfile::tempfile().unwrap();
        file.write_all(b"one two").unwrap();
        file.rewind().unwrap();
        check(file).await;

        let (reader, mut writer) = io::pipe().unwrap();
        writer.write_all(b"one two").unwrap();
        drop(writer);
        check(reader).await;

        let (reader, mut writer) = UnixStream::pair().unwrap();
        writer.write_all(b"one two").unwrap();
        drop(writer);
        check(reader).await;
    }

    #[tokio::test]
    async fn what_cannot_be_read_is_no_input() {
        let (_reader, writer) = io::pipe().unwrap();
        for fd in
            [File::open("/dev/null").unwrap().into(), File::open("/").unwrap().into(), OwnedFd::from(writer)]
        {
            assert!(Source::open(fd).unwrap().is_none());
        }
    }
}
