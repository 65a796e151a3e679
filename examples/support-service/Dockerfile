ARG BASE=python:3.15-slim
FROM ${BASE}
WORKDIR /app
COPY requirements.txt .
RUN python3 -m venv /opt/app && /opt/app/bin/pip install --no-cache-dir -r requirements.txt
COPY app.py .
USER 1000
ENV PATH=/opt/app/bin:$PATH
ENV OTEL_TRACES_EXPORTER=none OTEL_METRICS_EXPORTER=none OTEL_LOGS_EXPORTER=none
CMD ["opentelemetry-instrument", "uvicorn", "app:app", "--host", "0.0.0.0", "--port", "8080"]
