# The example worker. The build context is the repository's root.
FROM python:3.15-slim

COPY pyproject.toml README.md /src/
COPY consumers /src/consumers
COPY adapters /src/adapters
RUN pip install --no-cache-dir "/src[kafka,rabbitmq]"

WORKDIR /app
COPY examples examples

USER nobody
ENV PYTHONUNBUFFERED=1
EXPOSE 9464
CMD ["tidegate", "run", "examples.billing:app", "--metrics", "0.0.0.0:9464"]
