//! The `Accept` header: which encoding, and which view of an object.

use http::HeaderMap;
use http::header::ACCEPT;
use kubeveil_cache::wire::Encoding;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    Json,
    Protobuf,
    Yaml,
}

impl Format {
    /// The encoding to work in. YAML is made from JSON at the very end.
    pub fn encoding(self) -> Encoding {
        match self {
            Self::Json | Self::Yaml => Encoding::Json,
            Self::Protobuf => Encoding::Protobuf,
        }
    }

    pub fn media_type(self) -> &'static str {
        match self {
            Self::Yaml => "application/yaml",
            _ => self.encoding().media_type(),
        }
    }

    /// Turns a whole body in [`encoding`](Self::encoding) into this format.
    pub fn finish(self, mut body: Vec<u8>) -> Vec<u8> {
        if self == Self::Yaml
            && let Ok(value) = serde_json::from_slice::<serde_json::Value>(&body)
            && let Ok(yaml) = serde_saphyr::to_string(&value)
        {
            return yaml.into_bytes();
        }
        if self != Self::Protobuf && !body.ends_with(b"\n") {
            body.push(b'\n');
        }
        body
    }
}

impl From<Encoding> for Format {
    fn from(encoding: Encoding) -> Self {
        match encoding {
            Encoding::Json => Self::Json,
            Encoding::Protobuf => Self::Protobuf,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum View {
    Whole,
    Metadata,
    MetadataList,
    Table,
}

impl View {
    pub fn of(is_metadata_only: bool, is_list: bool) -> Self {
        match (is_metadata_only, is_list) {
            (false, _) => Self::Whole,
            (true, true) => Self::MetadataList,
            (true, false) => Self::Metadata,
        }
    }
}

/// One entry of the header.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Offer {
    pub format: Format,
    pub view: View,
    /// Whether the view is that of `meta.k8s.io/v1beta1`.
    pub is_beta: bool,
    pub is_pretty: bool,
    /// Whether it has `drop=metadata.managedFields`.
    pub drops_managed_fields: bool,
}

impl Offer {
    pub fn new(format: Format, view: View) -> Self {
        Self {
            format,
            view,
            is_beta: false,
            is_pretty: false,
            drops_managed_fields: false,
        }
    }

    pub fn is_metadata(self) -> bool {
        matches!(self.view, View::Metadata | View::MetadataList)
    }

    /// The entry for the apiserver. It has no `drop`, which only some versions know.
    pub fn header(self) -> String {
        let media_type = self.format.media_type();
        let kind = match self.view {
            View::Whole => return media_type.to_owned(),
            View::Metadata => "PartialObjectMetadata",
            View::MetadataList => "PartialObjectMetadataList",
            View::Table => "Table",
        };
        let version = if self.is_beta { "v1beta1" } else { "v1" };
        format!("{media_type};as={kind};g=meta.k8s.io;v={version}")
    }
}

/// The entries, best first. `None` stands for one that kubeveil does not understand.
#[derive(Clone, Debug)]
pub struct Accept(Vec<Option<Offer>>);

impl Accept {
    pub fn of(headers: &HeaderMap) -> Self {
        let header = headers.get(ACCEPT).map(|value| value.to_str());
        match header.unwrap_or(Ok("")).unwrap_or("?") {
            "" => Self(vec![Some(Offer::new(Format::Json, View::Whole))]),
            header => {
                let mut entries: Vec<_> = header.split(',').take(32).map(entry).collect();
                entries.sort_by_key(|(rank, _)| std::cmp::Reverse(*rank));
                Self(entries.into_iter().map(|(_, offer)| offer).collect())
            }
        }
    }

    /// The entries before the first that is not understood, which the apiserver might prefer.
    pub fn certain(&self) -> impl Iterator<Item = Offer> {
        self.0.iter().map_while(|offer| *offer)
    }

    pub fn understood(&self) -> impl Iterator<Item = Offer> {
        self.0.iter().flatten().copied()
    }

    pub fn drops_managed_fields(&self) -> bool {
        (self.understood().next()).is_some_and(|it| it.drops_managed_fields)
    }

    pub fn format_of_errors(&self) -> Format {
        let plain = self.understood().find(|offer| offer.view == View::Whole);
        plain.map_or(Format::Json, |offer| offer.format)
    }
}

/// An entry's rank, by quality and then by how specific it is, and its meaning.
fn entry(text: &str) -> ((u32, bool), Option<Offer>) {
    let mut parts = text.split(';').map(str::trim);
    let media_type = parts.next().unwrap_or("");
    let (mut quality, mut is_pretty, mut is_known) = (1.0_f32, false, true);
    let mut drops_managed_fields = false;
    let (mut kind, mut group, mut version) = ("", "", "");
    for (key, value) in parts.filter_map(|part| part.split_once('=')) {
        match key.trim() {
            "q" => quality = value.parse().unwrap_or(0.0),
            "as" => kind = value,
            "g" => group = value,
            "v" => version = value,
            "pretty" => is_pretty = value == "1",
            // A target that is not known is ignored.
            "drop" => {
                drops_managed_fields = value.split('+').any(|it| it == "metadata.managedFields")
            }
            "charset" => {}
            "stream" if value == "watch" => {}
            _ => is_known = false,
        }
    }
    let format = match media_type {
        "application/json" | "application/*" | "*/*" | "*" => Some(Format::Json),
        "application/vnd.kubernetes.protobuf" => Some(Format::Protobuf),
        "application/yaml" => Some(Format::Yaml),
        _ => None,
    };
    let view = match (kind, group, version) {
        ("", "", "") => Some(View::Whole),
        ("PartialObjectMetadata", "meta.k8s.io", "v1" | "v1beta1") => Some(View::Metadata),
        ("PartialObjectMetadataList", "meta.k8s.io", "v1" | "v1beta1") => Some(View::MetadataList),
        ("Table", "meta.k8s.io", "v1" | "v1beta1") => Some(View::Table),
        _ => None,
    };
    let offer = format.zip(view).map(|(format, view)| Offer {
        format,
        view,
        is_beta: version == "v1beta1",
        is_pretty,
        drops_managed_fields,
    });
    let rank = ((quality * 1000.0) as u32, !media_type.contains('*'));
    (rank, offer.filter(|_| is_known))
}
