# shellcheck shell=bash
# Sourced by other scripts: fetches a model's safetensors files from the Hugging Face hub, or from HF_ENDPOINT.
#
# Files grow in DIRECTORY.partial, where a later run resumes them if the model has not changed since. That becomes
# DIRECTORY only when all of them are whole and on the disk, so a DIRECTORY that exists can be trusted.

download_failed() {
  echo "${0##*/}: $*" >&2
  exit 1
}

# hub_curl FILE OPTION...: FILE is one of model $name at $revision.
hub_curl() {
  local path endpoint=${HF_ENDPOINT:-https://huggingface.co}
  path=$(jq -rn --arg file "$1" '$file | split("/") | map(@uri) | join("/")')
  shift
  # The token is not an argument, which any user of the machine could read.
  curl --location --connect-timeout 30 --speed-limit 1 --speed-time 300 \
    --header @<(echo "${HF_TOKEN:+Authorization: Bearer $HF_TOKEN}") \
    "$@" --url "${endpoint%/}/$name/resolve/$revision/$path"
}

# Sets $headers to those of FILE, redirections included, and $status to the last status.
hub_head() {
  headers=$(hub_curl "$1" --head --silent --show-error | tr -d '\r') ||
    download_failed "\"$name\" is not a file or directory, and the hub could not be reached to download it."
  status=$(awk '/^HTTP/ { status = $2 } END { print status }' <<<"$headers")
}

header_value() { sed -n "s/^$1: *//Ip" <<<"$headers" | tail -n 1 | tr -d '"'; }

download_file() {
  local file=$1 target=$staging/$1 size checksum progress=(--silent --show-error)
  hub_head "$file"
  [[ $status == 200 ]] || download_failed "could not download $file of $name: HTTP status $status."
  size=$(header_value content-length)
  checksum=$(header_value x-linked-etag)
  mkdir -p "$(dirname "$target")"
  touch "$target"
  if [[ $(stat -c %s "$target") != "$size" ]]; then
    echo "Downloading $file of $name"
    [[ ! -t 2 ]] || progress=(--progress-bar)
    hub_curl "$file" "${progress[@]}" --fail --continue-at - --output "$target" || {
      (($? != 33)) || rm "$target" # The server cannot resume.
      download_failed "the download of $file broke off. Run the same command again to go on."
    }
  fi
  if [[ -n $size && $(stat -c %s "$target") != "$size" ]] ||
    [[ ${#checksum} == 64 && $(sha256sum <"$target") != "$checksum"* ]]; then
    rm "$target"
    download_failed "$file arrived damaged, and was deleted. Run the same command again."
  fi
  sync "$target"
}

download_listed_files() {
  local files file
  files=$(jq -er '[.weight_map[]] | unique[]' "$1") || download_failed "the index of $name lists no files."
  while IFS= read -r file; do
    [[ $file != /* && /$file/ != */../* ]] || download_failed "the index of $name leads outside its directory: $file"
    download_file "$file"
  done <<<"$files"
}

# download_model NAME DIRECTORY
download_model() (
  local name=$1 directory=$2 staging=$2.partial revision=main headers status first version
  [[ ! -d $directory ]] || return 0
  install_packages curl ca-certificates jq

  for first in model.safetensors.index.json model.safetensors; do
    hub_head "$first"
    [[ $status != 200 ]] || break
  done
  case $status in
    200) ;;
    401 | 403 | 404)
      download_failed "\"$name\" is not a file or directory, and the hub offers no model.safetensors or index of that" \
        "name (HTTP status $status). Check the spelling; for a private or gated model, set HF_TOKEN."
      ;;
    *) download_failed "could not download $name: HTTP status $status." ;;
  esac
  revision=$(header_value x-repo-commit)
  version=${revision:-$(header_value etag)}
  revision=${revision:-main}

  mkdir -p "$(dirname "$directory")"
  exec 3>"$directory.lock"
  flock 3
  [[ ! -d $directory ]] || return 0
  [[ -n $version && $(cat "$staging/.version" 2>/dev/null) == "$version" ]] || rm -rf "$staging"
  mkdir -p "$staging"
  echo "$version" >"$staging/.version"

  download_file "$first"
  [[ $first != *.json ]] || download_listed_files "$staging/$first"
  mv -T "$staging" "$directory"
)

# download_beside NAME DIRECTORY FILE...: adds the files that a downloaded model lacks, each once it is whole.
download_beside() (
  local name=$1 directory=$2 staging=$2.partial revision=main headers status file
  shift 2
  exec 3>"$directory.lock"
  flock 3
  for file in "$@"; do
    [[ ! -f $directory/$file ]] || continue
    install_packages curl ca-certificates jq
    download_file "$file"
    mv "$staging/$file" "$directory/$file"
  done
  rm -rf "$staging"
)
