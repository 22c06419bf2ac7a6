//! Notices that another file has taken the database's place. An open connection would go on with the old one.

use std::{
    fs::File,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::{Mutex, MutexGuard},
};

use estorno_core::error::{Kind, Result};

use crate::error::unavailable;

/// A device and an inode.
pub(crate) type FileId = (u64, u64);

fn id_of(path: &Path) -> Option<FileId> {
    path.metadata().ok().map(|file| (file.dev(), file.ino()))
}

pub(crate) struct DatabaseFile {
    pub path: PathBuf,
    /// The file that was opened last, and its WAL. Keeping the WAL open stops its inode from being used again.
    opened: Mutex<Option<(FileId, Option<File>)>>,
}

impl DatabaseFile {
    pub fn new(path: &Path) -> Self {
        Self { path: path.to_owned(), opened: Mutex::default() }
    }

    fn opened(&self) -> MutexGuard<'_, Option<(FileId, Option<File>)>> {
        self.opened.lock().expect("no panic holds this lock")
    }

    pub fn was_opened(&self) -> bool {
        self.opened().is_some()
    }

    pub fn beside(&self, suffix: &str) -> std::io::Result<PathBuf> {
        let mut path = self.path.canonicalize()?.into_os_string();
        path.push(suffix);
        Ok(path.into())
    }

    /// Call it once a connection has read the file.
    pub fn note_opened(&self) -> Option<FileId> {
        let id = id_of(&self.path)?;
        *self.opened() = Some((id, self.beside("-wal").and_then(File::open).ok()));
        Some(id)
    }

    /// The file that is there now. It fails if that file is not safe to open.
    pub fn present(&self) -> Result<Option<FileId>> {
        let present = id_of(&self.path);
        let path = self.path.display();
        let Some((opened, wal)) = &*self.opened() else { return Ok(present) };
        let has_old_wal =
            || wal.as_ref().and_then(|wal| wal.metadata().ok()).is_some_and(|wal| wal.nlink() > 0);
        match present {
            None => Err(unavailable(format!("the file {path} is gone"))),
            Some(id) if id != *opened && has_old_wal() => Err(Kind::Superseded.error(format!(
                "{path} was replaced while it was in use, and SQLite would apply the old file's WAL to the new one. \
                 Stop every program that uses it, delete its -wal and -shm files, and restore it again"
            ))),
            _ => Ok(present),
        }
    }
}
