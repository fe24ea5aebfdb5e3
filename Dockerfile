# whisperjet serve, on the CPU. This file has not been built; see docs/serve.md.
FROM python:3.12-slim
COPY . /source
RUN pip install --no-cache-dir "/source[serve]" \
    && useradd --create-home whisperjet \
    && install -d -o whisperjet /cache
USER whisperjet
ENV WHISPERJET_CACHE=/cache/whisperjet HF_HOME=/cache/huggingface
VOLUME /cache
EXPOSE 8000
HEALTHCHECK --start-period=15m CMD ["python", "-c", "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/health')"]
ENTRYPOINT ["whisperjet", "serve", "--host", "0.0.0.0"]
