//! The operator's questions about a job's files and its terminal.

use std::{path::PathBuf, time::Duration};

use pbs_protocol::{FileOperation, JobContext, JobFile, OutputChunk, Question, RunAs};
use pbs_supervisor::{Account, FileAction, FileReply, FileRequest, Request, line, terminal};
use pbs_syntax::{NodeName, Outcome, OutputFile, RunId, Stream};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::{
    environment::{self, Environment},
    host::{Host, decline, refuse},
    spawner::connect_to,
    spool::spool_name,
};

const ANSWER_TIMEOUT: Duration = Duration::from_secs(20);

impl Host {
    pub fn output_file(
        &self,
        job: &JobContext,
        stream: Stream,
        account: &Account,
        env: &Environment,
    ) -> Result<OutputFile, Outcome> {
        let directory = match (&job.options.work_dir, &job.run_as) {
            (Some(directory), _) => directory.into(),
            (None, RunAs::Guest(_)) => self.spool.kept_output(job.uid),
            (None, RunAs::User { .. }) => account.home.clone(),
        };
        let file = job.options.output_file(stream, job.id, &directory, Some(env));
        file.map_err(|message| Outcome {
            exit_status: Some(Outcome::BAD_OUTPUT),
            ..refuse(message)
        })
    }

    /// Where output waits until it has been delivered to the submit host.
    pub fn spool_file(&self, job: &JobContext, stream: Stream) -> PathBuf {
        self.spool.kept_output(job.uid).join(spool_name(job.id, stream))
    }

    pub async fn answer(
        &self,
        question: Question,
        node: &NodeName,
    ) -> Result<Option<OutputChunk>, String> {
        let may_be_missing = match &question {
            Question::File { job, file, operation: FileOperation::Read { .. } } => match file {
                JobFile::Output(_) => true,
                // If it is there, its user was known once, and the name service may be away.
                JobFile::Spool(stream) => self.spool_file(job, *stream).symlink_metadata().is_err(),
                _ => false,
            },
            _ => false,
        };
        let ask = async {
            let mut connection = match question {
                Question::File { job, file, operation } => {
                    let request = self.file_request(&job, node, file, operation).await?;
                    self.spawner.ask(&Request::File(Box::new(request))).await.map_err(decline)?
                }
                Question::Terminal { run, request } => {
                    let mut connection =
                        connect_to(&self.spool.run_directory(run), terminal::SOCKET)
                            .await
                            .map_err(decline)?;
                    connection.write_all(&line(&request)).await.map_err(decline)?;
                    connection
                }
            };
            let mut reply = Vec::new();
            connection.read_to_end(&mut reply).await.map_err(decline)?;
            serde_json::from_slice(&reply).map_err(decline)
        };
        let silent = |_| format!("a file system on {node} does not answer");
        match tokio::time::timeout(ANSWER_TIMEOUT, ask).await.map_err(silent)? {
            Ok(FileReply::Bytes(bytes)) => Ok(Some(OutputChunk { bytes, mode: None })),
            Ok(FileReply::Part { bytes, mode }) => {
                Ok(Some(OutputChunk { bytes, mode: Some(mode) }))
            }
            Ok(FileReply::Missing) => Ok(None),
            // A job that cannot start here has written nothing.
            Err(Outcome { cause: pbs_syntax::Cause::LaunchFailed, .. }) if may_be_missing => {
                Ok(None)
            }
            Ok(FileReply::Failed(message)) | Err(Outcome { message, .. }) => {
                Err(pbs_syntax::abridged(&message))
            }
        }
    }

    async fn file_request(
        &self,
        job: &JobContext,
        node: &NodeName,
        file: JobFile,
        operation: FileOperation,
    ) -> Result<FileRequest, Outcome> {
        let account = self.account(job, node).await?;
        let env = environment::of_job(job, &account, node);
        let stream_file = |stream| self.output_file(job, stream, &account, &env);
        let output_file = matches!(file, JobFile::Output(Stream::Error))
            .then(|| stream_file(Stream::Output))
            .transpose()?;
        let bookmark = match (&file, &operation) {
            (JobFile::Output(stream), FileOperation::Write { origin: Some(origin), .. }) => {
                if origin.offset == 0 {
                    self.spool.prune_bookmarks();
                }
                let run = RunId { job: job.uid, attempt: origin.attempt };
                Some((self.spool.bookmark(run, *stream), origin.offset))
            }
            _ => None,
        };
        // A staged file is written beside its place and then renamed, since it may be the very file that is being read.
        let (mut final_path, mut aside) = (None, None);
        let file = match file {
            JobFile::Output(stream) => stream_file(stream)?,
            // The name may be a later job's by now.
            JobFile::LateOutput(stream) => {
                aside = Some(spool_name(job.id, stream));
                stream_file(stream)?
            }
            JobFile::Spool(stream) => OutputFile::at(self.spool_file(job, stream)),
            JobFile::Staged(path) => {
                let path =
                    account.home.join(pbs_syntax::expand_variables(&path, &env).map_err(refuse)?);
                match operation {
                    FileOperation::Read { .. } | FileOperation::Remove => OutputFile::at(path),
                    _ => OutputFile::at(
                        final_path.insert(path).with_added_extension(format!("{}.part", job.id)),
                    ),
                }
            }
        };
        let action = match operation {
            FileOperation::Read { offset } => FileAction::Read { offset },
            FileOperation::Write { chunk, is_first, .. } if final_path.is_some() => {
                FileAction::Draft { bytes: chunk.bytes, is_first }
            }
            FileOperation::Write { chunk, is_first, .. } => match bookmark {
                Some((bookmark, offset)) => {
                    FileAction::AppendOnce { bytes: chunk.bytes, offset, bookmark }
                }
                None => FileAction::Append { bytes: chunk.bytes, truncate: is_first },
            },
            FileOperation::Finish { .. } if aside.is_some() => FileAction::Place,
            FileOperation::Finish { mode } => {
                final_path.map_or(FileAction::Sync, |to| FileAction::Rename { to, mode })
            }
            FileOperation::Remove => FileAction::Remove,
        };
        Ok(FileRequest { account, umask: job.umask, file, output_file, aside, action })
    }
}
