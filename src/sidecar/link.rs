//! The sidecar's call to the controller. It is made again for as long as the hold lasts.

use std::time::{Duration, Instant};

use anyhow::Context;
use http::Uri;
use tokio::sync::{mpsc, watch};
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};
use tokio_stream::StreamExt;
use tokio_stream::wrappers::WatchStream;
use tonic::transport::Endpoint;
use tonic::{Code, Status, Streaming};

use crate::api::follow_request::Message;
use crate::api::sidecars_client::SidecarsClient;
use crate::api::{self, FollowRequest, Hello, Note, Outlook};

/// The controller speaks every two seconds.
const SILENCE: Duration = Duration::from_secs(6);
const CONNECT: Duration = Duration::from_secs(1);
/// Its Service leads to the standby as often as to the leader, so the first tries come without a pause.
const QUICK_TRIES: usize = 12;
const MAX_ANSWER: usize = 64 << 10;

pub struct Link {
    /// `None` when the call has broken.
    pub outlooks: mpsc::Receiver<Option<Outlook>>,
    /// Each replaces the last.
    notes: watch::Sender<Note>,
    task: JoinHandle<()>,
}

impl Link {
    pub fn start(controllers: Vec<Uri>, hello: Hello, deleted: Instant) -> Self {
        let ((out, outlooks), (notes, noted)) = (mpsc::channel(4), watch::channel(Note::default()));
        let task = tokio::spawn(async move {
            let (mut warned, mut controllers) = (false, controllers.iter().cycle().peekable());
            for tries in 0.. {
                let Some(controller) = controllers.peek() else { return };
                let hello = Hello { deleted_ms_ago: api::millis(deleted.elapsed()), ..hello.clone() };
                match timeout(SILENCE, call(controller, hello, noted.clone()))
                    .await
                    .context("no answer")
                    .flatten()
                {
                    Ok(mut answers) => {
                        while let Ok(Ok(Some(outlook))) = timeout(SILENCE, answers.message()).await {
                            let _ = out.send(Some(outlook)).await;
                        }
                        if noted.borrow().outcome.is_some() {
                            return;
                        }
                        let _ = out.send(None).await;
                    }
                    // This address works, and the next may take a second to fail.
                    Err(error) if tries < QUICK_TRIES && is_standby(&error) => continue,
                    Err(error) if tries >= QUICK_TRIES && !std::mem::replace(&mut warned, true) => {
                        tracing::warn!(
                            error = format!("{error:#}"),
                            "cannot ask the controller; using the blind times"
                        );
                    }
                    Err(_) => {}
                }
                controllers.next();
                if tries >= QUICK_TRIES {
                    sleep(Duration::from_millis(fastrand::u64(250..1000))).await;
                }
            }
        });
        Self { outlooks, notes, task }
    }

    pub fn note(&self, note: Note) {
        self.notes.send_replace(note);
    }

    /// Completes when the controller has the last note.
    pub async fn finish(mut self, note: Note) {
        self.note(note);
        self.outlooks.close();
        let _ = self.task.await;
    }
}

fn is_standby(error: &anyhow::Error) -> bool {
    error.downcast_ref::<Status>().is_some_and(|status| status.code() == Code::Unavailable)
}

async fn call(
    controller: &Uri,
    hello: Hello,
    notes: watch::Receiver<Note>,
) -> anyhow::Result<Streaming<Outlook>> {
    let channel = timeout(CONNECT, Endpoint::from(controller.clone()).connect()).await??;
    let messages =
        tokio_stream::once(Message::Hello(hello)).chain(WatchStream::new(notes).map(Message::Note));
    let requests = messages.map(|message| FollowRequest { message: Some(message) });
    Ok(SidecarsClient::new(channel)
        .max_decoding_message_size(MAX_ANSWER)
        .follow(requests)
        .await?
        .into_inner())
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering};

    use futures::stream::{BoxStream, iter};
    use tokio::net::TcpListener;
    use tokio_stream::wrappers::TcpListenerStream;
    use tonic::transport::Server;
    use tonic::{Request, Response};

    use super::*;
    use crate::api::sidecars_server::{Sidecars, SidecarsServer};

    /// A Service that leads to the standby so many times, and then to a leader that gives its name.
    struct Service(AtomicUsize, &'static str);

    #[tonic::async_trait]
    impl Sidecars for Service {
        type FollowStream = BoxStream<'static, Result<Outlook, Status>>;

        async fn follow(
            &self,
            _: Request<Streaming<FollowRequest>>,
        ) -> Result<Response<Self::FollowStream>, Status> {
            match self.0.fetch_update(Ordering::Relaxed, Ordering::Relaxed, |left| left.checked_sub(1)) {
                Ok(_) => Err(Status::unavailable("standby")),
                Err(_) => Ok(Response::new(Box::pin(iter([Ok(Outlook {
                    pass: self.1.into(),
                    ..Outlook::default()
                })])))),
            }
        }
    }

    async fn serve(standbys: usize, name: &'static str) -> Uri {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let uri = format!("http://{}", listener.local_addr().unwrap()).parse().unwrap();
        let service = SidecarsServer::new(Service(standbys.into(), name));
        tokio::spawn(Server::builder().serve_with_incoming(service, TcpListenerStream::new(listener)));
        uri
    }

    #[tokio::test]
    async fn an_address_that_leads_to_the_standby_is_tried_again_but_not_for_ever() {
        for (standbys, answerer) in [(3, "first"), (usize::MAX, "second")] {
            let controllers = vec![serve(standbys, "first").await, serve(0, "second").await];
            let mut link = Link::start(controllers, Hello::default(), Instant::now());
            assert_eq!(link.outlooks.recv().await.flatten().unwrap().pass, answerer);
        }
    }
}
