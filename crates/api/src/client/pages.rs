//! Lists that are fetched one page at a time.

use futures_util::stream::{self, BoxStream};
use futures_util::{StreamExt, TryStreamExt};

use super::{Client, Result};

/// A list that may be too long to keep in memory, and so is fetched as it is read.
pub struct Pages<T>(BoxStream<'static, Result<Vec<T>>>);

/// Some items, and where the next page starts.
type Page<T, P> = (Vec<T>, Option<P>);

impl<T: Send + 'static> Pages<T> {
    pub(super) fn new<P: Send + 'static, F: Future<Output = Result<Page<T, P>>> + Send + 'static>(
        client: &Client,
        first: P,
        fetch: impl Fn(Client, P) -> F + Send + 'static,
    ) -> Self {
        let client = client.clone();
        let pages = stream::try_unfold(Some(first), move |from| {
            let page = from.map(|from| fetch(client.clone(), from));
            async move {
                match page {
                    Some(page) => page.await.map(Some),
                    None => Ok(None),
                }
            }
        });
        Self(pages.fuse().boxed())
    }

    /// Returns the next page, or `None` at the end.
    pub async fn next(&mut self) -> Result<Option<Vec<T>>> {
        self.0.try_next().await
    }

    /// Fetches the whole list.
    pub async fn all(self) -> Result<Vec<T>> {
        self.0.try_concat().await
    }
}
